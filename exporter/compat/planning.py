"""Released functions of the planner, in terms of today's."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from exporter.model import claims


def _worded(function: Callable[..., Any]) -> Callable[..., Any]:
    """A claim's resource used to be the words that name it."""

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        found = function(*arguments, **named)
        if isinstance(found, claims.Claim):
            return claims.Claim(str(found.resource), found.terms)
        return [claims.Claim(str(each.resource), each.terms) for each in found]

    return call


address_claim = _worded(claims.address_claim)
listener_claims = _worded(claims.listener_claims)
route_claims = _worded(claims.route_claims)
rule_claim = _worded(claims.rule_claim)
rule_claims = _worded(claims.rule_claims)

"""The `exporter:` settings of a stack. Every problem is reported at once."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from exporter.errors import ExporterError
from exporter.model.fields import INTERFACE, canonical_address
from exporter.model.key_template import parse_template
from exporter.model.keys import key_problem
from exporter.model.pools import Pool, parse_range
from exporter.model.selectors import LABEL_KEY, LABEL_VALUE, parse_selector
from exporter.model.targets import DEFAULT_TARGET, target_named, target_names

BackendMode = Literal["nodes", "ready-nodes", "endpoint-nodes", "pods"]


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _checked_by(parse: Any) -> AfterValidator:
    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def _check_prefix(prefix: str) -> None:
    if problem := key_problem(prefix):
        raise ValueError(f"{problem}; write a path such as edge/clusters, with no slash at either end")


def _check_address(text: str) -> str:
    try:
        return canonical_address(text)
    except ValueError:
        raise ValueError("write one IPv4 or IPv6 address, such as 192.0.2.10") from None


def _check_range(text: str) -> None:
    try:
        parse_range(text)
    except ValueError as error:
        raise ValueError(f"{error}; write a CIDR or first-last") from None


def _check_target(name: str) -> None:
    if name not in target_names():
        raise ValueError(f"no target has that name{suggestion(name, target_names())}")


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


_one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_empty_as_unset = BeforeValidator(lambda value: None if value == "" else value)
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_OPTIONS = "<target>"
_WORD = r"[A-Za-z0-9][-A-Za-z0-9_.]{0,127}"

Word = Annotated[str, _matching(_WORD, "use letters, digits, '-', '_' and '.', starting with a letter or digit")]
Namespace = Annotated[str, _matching(_DNS_LABEL, "write one namespace's name; several go in a list, as [shop, blog]")]
Selector = Annotated[str, _checked_by(parse_selector)]
Address = Annotated[str, AfterValidator(_check_address)]
Ranges = Annotated[tuple[Annotated[str, _checked_by(_check_range)], ...], _one_or_many]
Number = Annotated[int, BeforeValidator(_no_boolean)]
Port = Annotated[Number, Field(ge=1, le=65535)]
Text = Annotated[str, Field(min_length=1)]
BalancerName = Annotated[str, _matching(_DNS_LABEL, "name a balancer with lower-case letters, digits and '-'")]
ServicePort = Annotated[str, _matching(rf"{_DNS_LABEL}/{_DNS_LABEL}:{_DNS_LABEL}", "write namespace/service:port")]
ObjectName = Annotated[str, _matching(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", "use lower-case letters, digits, '-' and '.'")]
LabelKey = Annotated[str, _matching(LABEL_KEY.pattern, "write a label's name, such as role or example.net/role")]
LabelValue = Annotated[str, _matching(LABEL_VALUE.pattern, "use up to 63 letters, digits, '-', '_' and '.'")]
Digest = Annotated[str, _matching(r"[a-z]+-[0-9a-f]{12}", "paste a digest that a guard printed")]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel)


class Toleration(Section):
    key: Annotated[LabelKey | None, _empty_as_unset] = None
    operator: Annotated[Literal["Equal", "Exists"] | None, _empty_as_unset] = None
    value: LabelValue | None = None
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: Number | None = None


class InCluster(Section):
    """Runs a balancer's agent as a DaemonSet."""

    image: Annotated[str, _matching(r"\S+", "write an image's name, with no spaces")]
    consul_address: Text | None = None  # None: the address that the stack itself uses
    namespace: Namespace = "kube-system"
    clusters: Annotated[tuple[Word, ...], _one_or_many] = ()  # none: every cluster
    token_secret: ObjectName | None = None
    token_secret_key: Annotated[str, _matching(r"[-\w.]+", "use letters, digits, '-', '_' and '.'")] = "token"
    consul_tls_secret: ObjectName | None = None
    consul_client_certificate: bool = False
    certificates_secret: ObjectName | None = None
    templates_config_map: ObjectName | None = None
    node_selector: dict[LabelKey, LabelValue] = {}
    tolerations: tuple[Toleration, ...] = ()
    interface: Annotated[str, _matching(INTERFACE, "give a name such as eth0")] | None = None  # None: no keepalived
    router_id: Annotated[Number, Field(ge=1, le=255)] = 51
    peers: Annotated[tuple[Address, ...], _one_or_many] = ()
    status_port: Port = 9180


class Balancer(Section):
    address: Address
    http_port: Port = 80
    https_port: Port = 443
    shared_pool: Ranges = ()
    default: bool = False
    max_backends: Annotated[Number, Field(ge=1)] | None = None
    backends: BackendMode = "nodes"
    node_selector: Selector = ""
    default_backend: ServicePort | None = None
    ingresses: bool = True
    config_maps: bool = True
    kubernetes: InCluster | None = None
    target: Annotated[str, _checked_by(_check_target)] = DEFAULT_TARGET
    options: Any = Field(default=None, validate_default=True, alias=_OPTIONS)  # written under the target's name

    @model_validator(mode="before")
    @classmethod
    def _find_options(cls, given: Any) -> Any:
        target = given.get("target", DEFAULT_TARGET) if isinstance(given, dict) else None
        if target in target_names() and target_named(str(target)).options:
            return {_OPTIONS if key == target else key: value for key, value in given.items()}
        return given

    @field_validator("options")
    @classmethod
    def _read_options(cls, given: Any, info: ValidationInfo) -> Any:
        model = target_named(info.data["target"]).options if "target" in info.data else None
        return model.model_validate({} if given is None else given) if model else None


class Settings(Section):
    cluster_id: Word
    kv_prefix: Annotated[str, _checked_by(_check_prefix)] = "kube-service-exporter"
    services_key_template: Annotated[str, _checked_by(parse_template)] = ""
    namespaces: Annotated[tuple[Namespace, ...], _one_or_many] = ()
    node_selectors: Annotated[tuple[Selector, ...], _one_or_many] = ()
    node_min_count: Annotated[Number, Field(ge=0)] = 1
    catalog: bool = False
    catalog_max_instances: Annotated[Number, Field(ge=1)] = 8
    catalog_checks: bool = False
    manifests: Annotated[tuple[Text, ...], _one_or_many] = ()
    api_timeout_seconds: Annotated[float, BeforeValidator(_no_boolean), Field(gt=0, le=600)] = 20
    max_delete_percent: Annotated[float, BeforeValidator(_no_boolean), Field(ge=0, le=100)] = 30
    approve: Annotated[tuple[Digest, ...], BeforeValidator(lambda value: _split_digests(value))] = ()
    balancers: dict[BalancerName, Balancer] = {}
    other_classes: Annotated[tuple[Text, ...], _one_or_many] = ()
    pools: dict[str, Ranges] = {}
    weight: Annotated[Number, Field(ge=0, le=10000)] = 100
    config_map_label: Annotated[Selector, Field(min_length=1)] = "app=loadbalancer"
    config_map_cross_namespace: bool = False

    @property
    def default_balancer(self) -> str | None:
        return next((name for name, balancer in self.balancers.items() if balancer.default), None)

    @property
    def in_cluster_balancers(self) -> dict[str, InCluster]:
        """Those whose agent runs in this cluster."""
        wanted = {name: each.kubernetes for name, each in self.balancers.items() if each.kubernetes}
        return {name: each for name, each in wanted.items() if not each.clusters or self.cluster_id in each.clusters}

    def covers(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces


def _split_digests(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """`values` holds the `exporter:` keys without that prefix."""
    try:
        settings = Settings.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise ExporterError(*(_describe(each, values) for each in error.errors()), *_clashes_among(values)) from None
    if problems := list(_clashes(settings.balancers, settings.pools)):
        raise ExporterError(*problems)
    return settings


def _clashes_among(values: Mapping[str, Any]) -> list[str]:
    """The clashes of balancers and pools, if those two can be read while another setting cannot."""
    try:
        part = Settings.model_validate(
            {"clusterId": "any"} | {key: values[key] for key in ("balancers", "pools") if values.get(key)}
        )
    except ValidationError:
        return []
    return list(_clashes(part.balancers, part.pools))


def _clashes(balancers: Mapping[str, Balancer], pools: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
    for name in pools:
        if name not in balancers:
            yield f"exporter:pools.{name}: no balancer has that name{suggestion(name, balancers)}"
    if len(defaults := [name for name, balancer in balancers.items() if balancer.default]) > 1:
        yield f"exporter:balancers: {' and '.join(defaults)} each have default: true; keep it on one"
    for name, balancer in balancers.items():
        if balancer.http_port == balancer.https_port:
            yield f"exporter:balancers.{name}: httpPort and httpsPort are both {balancer.http_port}; change one"
        for peer in balancer.kubernetes.peers if balancer.kubernetes else ():
            place = f"exporter:balancers.{name}.kubernetes.peers"
            if (":" in peer) != (":" in balancer.address):
                yield f"{place}: {peer} is not of the IP version of {balancer.address}; give the peer's other address"
    for (name, one), (other_name, other) in itertools.combinations(balancers.items(), 2):
        if one.address == other.address and {one.http_port, one.https_port} & {other.http_port, other.https_port}:
            yield f"exporter:balancers: {name} and {other_name} both listen on {one.address}; give each its own address"
    named = {f"pools.{name}": ranges for name, ranges in pools.items()}
    named |= {f"balancers.{name}.sharedPool": balancer.shared_pool for name, balancer in balancers.items()}
    for (name, ranges), (other_name, other_ranges) in itertools.combinations(named.items(), 2):
        if overlap := Pool(ranges).overlap(Pool(other_ranges)):
            yield f"exporter:{name}: {overlap[0]} overlaps {overlap[1]} of {other_name}; put an address in one pool"


def suggestion(word: str, known: Any) -> str:
    """The end of a sentence that refuses `word`."""
    by_lower = {name.lower(): name for name in known}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"; did you mean {by_lower[near[0]]}?"
    return f"; use one of {', '.join(sorted(known))}" if by_lower else ""


def _is_section(kind: Any) -> bool:
    return hasattr(kind, "model_fields")


def _known_beside(path: list[int | str], target: str | None) -> list[str]:
    """The settings of the section that holds the last part of `path`."""
    kind: Any = Settings
    for part in path[:-1]:
        if part == _OPTIONS and target:
            kind = target_named(target).options
        elif _is_section(kind):
            kind = next(each.annotation for name, each in kind.model_fields.items() if part in (name, each.alias))
            kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
        else:  # a mapping or a list of sections
            kind = next(filter(_is_section, get_args(kind)))
    return [each.alias or name for name, each in kind.model_fields.items() if each.alias != _OPTIONS]


def _describe(error: ErrorDetails, values: Mapping[str, Any]) -> str:
    path = [part for part in error["loc"] if part != "[key]"]
    target = values["balancers"][path[1]].get("target") if _OPTIONS in path else None
    place = "exporter:" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    place = place.replace(_OPTIONS, str(target))
    if error["type"] == "extra_forbidden":
        return f"{place}: unknown setting{suggestion(str(path[-1]), _known_beside(path, target))}"
    if error["type"] == "missing":
        return f"{place} is required; add it to the stack's config"
    if error["input"] == "":
        return f"{place} is empty; give it a value, or remove it"
    advice = {
        "string_type": "write text, in quotes if it looks like a number or a boolean",
        "tuple_type": "write a list",
        "dict_type": "write a mapping",
        "model_type": "write a mapping",
    }.get(error["type"], error["msg"].removeprefix("Value error, ").replace("Input should", "it should"))
    return f"{place}: cannot use {error['input']!r:.200}: {advice}"


BACKEND_MODES: tuple[BackendMode, ...] = get_args(BackendMode)

"""Plain readings of what each target declares: where a request goes. Each gives a node port, or a status."""

import ipaddress
import json
import re

CLIENT = "198.51.100.7"


def _within(client, ranges):
    return any(each == "*" or ipaddress.ip_address(client) in ipaddress.ip_network(each) for each in ranges)


def octavia(result, host, path, port=80):
    """Policies have no order that we can rely on, so at most one may match."""
    listener = next(each for each in result.all("Listener") if each.inputs["protocolPort"] == port)

    def holds(rule):
        text, flags = (host, re.IGNORECASE) if rule["type"] == "HOST_NAME" else (path.partition("?")[0], 0)
        return bool(re.search(rule["value"].replace("[[]", r"\["), text, flags)) != rule["invert"]

    matching = [
        policy.inputs
        for policy in result.using("L7PolicyV2", "listenerId", listener)
        if all(holds(rule.inputs) for rule in result.using("L7RuleV2", "l7policyId", policy))
    ]
    assert len(matching) <= 1, matching
    if matching and matching[0]["action"] == "REDIRECT_PREFIX":
        return matching[0]["redirectHttpCode"]
    pool = result.find(matching[0]["redirectPoolId"] if matching else listener.inputs["defaultPoolId"])
    members = [member for each in result.using("Members", "poolId", pool) for member in each.inputs["members"]]
    return members[0]["protocolPort"] if members else 503


def gce_route_rule(result, host, path, port=80):
    """By the descriptions of HostRule and HttpRouteRule in Google's discovery document."""
    rule = next(each for each in result.all("GlobalForwardingRule") if each.inputs["portRange"] == str(port))
    url_map = result.find(result.find(rule.inputs["target"]).inputs["urlMap"]).inputs
    path = path.partition("?")[0]
    matching = [
        (not pattern.startswith("*"), len(pattern), each["pathMatcher"])
        for each in url_map["hostRules"]
        for pattern in each["hosts"]
        if pattern == "*" or re.fullmatch(re.escape(pattern).replace(r"\*", "[-a-z0-9.]*"), host.lower())
    ]
    matcher = next(each for each in url_map["pathMatchers"] if each["name"] == max(matching)[-1])
    for each in sorted(matcher["routeRules"], key=lambda each: each["priority"]):
        for match in each["matchRules"]:
            if path.startswith(match["prefixMatch"]) if "prefixMatch" in match else path == match["fullPathMatch"]:
                return each
    return {"service": matcher["defaultService"]}


def gce(result, host, path, port=80, client=CLIENT):
    rule = gce_route_rule(result, host, path, port)
    if "urlRedirect" in rule:
        return 308
    if fault := rule.get("routeAction", {}).get("faultInjectionPolicy"):
        return fault["abort"]["httpStatus"]
    service = result.find(rule["service"]).inputs
    if "securityPolicy" in service:
        rules = sorted(result.find(service["securityPolicy"]).inputs["rules"], key=lambda each: each["priority"])
        if next(each for each in rules if _within(client, each["match"]["config"]["srcIpRanges"]))["action"] != "allow":
            return 403
    if not service["backends"]:
        return 503
    (listed,) = result.using(
        "NetworkEndpointList", "networkEndpointGroup", result.find(service["backends"][0]["group"])
    )
    return listed.inputs["networkEndpoints"][0]["port"]


def f5_items(result):
    declaration = result.one("As3").inputs
    return json.loads(declaration["as3Json"])["declaration"][declaration["tenantFilter"]]["routes"]


def f5_services(result):
    """By class and port."""
    items = (each for each in f5_items(result).values() if isinstance(each, dict) and "virtualPort" in each)
    return {(each["class"], each["virtualPort"]): each for each in items}


def f5(result, host, path, port=80, client=CLIENT):
    """By the descriptions in AS3's schema, and what the iRule does with the policy's two variables."""
    items = f5_items(result)
    service = next(each for (_, number), each in f5_services(result).items() if number == port)
    policy, name = items[service["policyEndpoint"]["use"]], host.partition(":")[0]
    assert policy["strategy"] == "first-match"

    def holds(condition):
        if condition["type"] == "tcp":
            return _within(client, condition["address"]["values"])
        test, text = (condition["host"], name) if condition["type"] == "httpHost" else (condition["path"], path)
        fold = str if test.get("caseSensitive") else str.lower
        compare = {"equals": str.__eq__, "starts-with": str.startswith, "ends-with": str.endswith}[test["operand"]]
        return any(compare(fold(text.partition("?")[0]), fold(value)) for value in test["values"])

    actions = next(rule for rule in policy["rules"] if all(map(holds, rule["conditions"])))["actions"]
    found = {
        each["setVariable"]["name"]: int(each["setVariable"]["expression"]) for each in actions if "setVariable" in each
    }
    if found["exporter_labels"] not in (0, len(name.rstrip(".").split("."))):
        return 404
    if found["exporter_status"]:
        return found["exporter_status"]
    members = items[next(each["select"]["pool"]["use"] for each in actions if each["type"] == "forward")]["members"]
    return members[0]["servicePort"] if members else 503


READERS = {"octavia": octavia, "gce": gce, "f5": f5}

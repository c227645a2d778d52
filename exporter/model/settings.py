"""The `exporter:` settings of a stack."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticKnownError

from exporter.errors import ExporterError
from exporter.model.fields import INTERFACE
from exporter.model.key_template import parse_template
from exporter.model.setting_conflicts import conflicts
from exporter.model.setting_errors import OPTIONS, describe
from exporter.model.setting_types import (
    Address,
    BalancerName,
    Count,
    Digest,
    LabelKey,
    LabelValue,
    Namespace,
    Namespaces,
    Number,
    ObjectName,
    Port,
    PortSpans,
    Prefix,
    PublicKey,
    Ranges,
    Real,
    Section,
    Selector,
    ServicePort,
    Text,
    Word,
    checked_address,
    checked_by,
    empty_as_unset,
    matching,
    one_or_many,
    suggestion,
)
from exporter.model.targets import DEFAULT_TARGET, Support, target_named, target_names

__all__ = [
    "BACKEND_MODES",
    "BackendMode",
    "Balancer",
    "InCluster",
    "Limits",
    "Section",
    "Settings",
    "Toleration",
    "parse_settings",
    "suggestion",
]

BackendMode = Literal["nodes", "ready-nodes", "endpoint-nodes", "pods"]
BACKEND_MODES: tuple[BackendMode, ...] = get_args(BackendMode)


def _check_target(name: str) -> None:
    if name not in target_names():
        raise ValueError(f"no target has that name{suggestion(name, target_names())}")


def _split_digests(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Toleration(Section):
    key: Annotated[LabelKey | None, empty_as_unset] = None
    operator: Annotated[Literal["Equal", "Exists"] | None, empty_as_unset] = None
    value: LabelValue | None = None
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: Number | None = None


class InCluster(Section):
    """Runs a balancer's agent as a DaemonSet."""

    image: Annotated[str, matching(r"\S+", "write an image's name, with no spaces")]
    consul_address: Text | None = None  # None: the address that the stack itself uses
    namespace: Namespace = "kube-system"
    clusters: Annotated[tuple[Word, ...], one_or_many] = ()  # none: every cluster
    token_secret: ObjectName | None = None
    token_secret_key: Annotated[str, matching(r"[-\w.]+", "use letters, digits, '-', '_' and '.'")] = "token"
    consul_tls_secret: ObjectName | None = None
    consul_client_certificate: bool = False
    certificates_secret: ObjectName | None = None
    private_key_secret: ObjectName | None = None  # each of its entries is a private key
    access_log: bool = False
    templates_config_map: ObjectName | None = None
    node_selector: dict[LabelKey, LabelValue] = Field(default={})
    tolerations: tuple[Toleration, ...] = ()
    interface: Annotated[str, matching(INTERFACE, "give a name such as eth0")] | None = None  # None: no keepalived
    router_id: Annotated[Number, Field(ge=1, le=255)] = 51
    peers: Annotated[tuple[Address, ...], one_or_many] = ()
    status_port: Port = 9180


class Limits(Section):
    """What one namespace of one cluster may have on a balancer."""

    addresses: Count = 256
    ports: Count = 3000
    rules: Count = 20_000


class Balancer(Section):
    target: Annotated[str, checked_by(_check_target)] = DEFAULT_TARGET
    address: str = Field(default="", validate_default=True)  # empty only where the target allocates addresses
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
    host_sharing: Literal["any", "namespace"] = "any"
    namespaces: Namespaces = ()  # none: every namespace
    pod_ranges: Ranges = ()  # none: anywhere
    reserved_ports: PortSpans = ()
    limits: Limits = Limits()
    namespace_limits: dict[Namespace, Limits] = Field(default={})
    public_key: Annotated[tuple[PublicKey, ...], one_or_many] = ()  # several while a key is rotated
    ignored_annotations: Annotated[tuple[Text, ...], one_or_many] = ()
    control_plane_nodes: bool = False
    kubernetes: InCluster | None = None
    options: Any = Field(default=None, validate_default=True, alias=OPTIONS)  # written under the target's name

    @model_validator(mode="before")
    @classmethod
    def _find_options(cls, given: Any) -> Any:
        target = given.get("target", DEFAULT_TARGET) if isinstance(given, dict) else None
        if target in target_names() and target_named(str(target)).options:
            return {OPTIONS if key == target else key: value for key, value in given.items()}
        return given

    @model_serializer(mode="wrap")
    def _name_options(self, dump: Callable[["Balancer"], dict[str, Any]]) -> dict[str, Any]:
        return {self.target if key == OPTIONS else key: value for key, value in dump(self).items()}

    @field_validator("address")
    @classmethod
    def _read_address(cls, given: str, info: ValidationInfo) -> str:
        if given:
            return checked_address(given)
        if "target" in info.data and not target_named(info.data["target"]).support.allocates_addresses:
            raise PydanticKnownError("missing")
        return given

    @field_validator("namespaces", "pod_ranges")
    @classmethod
    def _refuse_empty(cls, given: tuple[Any, ...]) -> tuple[Any, ...]:
        if not given:
            raise ValueError("an empty list could mean none or all; list some, or leave the key out to allow all")
        return given

    @field_validator("options")
    @classmethod
    def _read_options(cls, given: Any, info: ValidationInfo) -> Any:
        model = target_named(info.data["target"]).options if "target" in info.data else None
        return model.model_validate({} if given is None else given) if model else None

    @property
    def support(self) -> Support:
        return target_named(self.target).support

    def admits(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces

    def limits_of(self, namespace: str) -> Limits:
        own = self.namespace_limits.get(namespace)
        return self.limits.model_copy(update=own.model_dump(exclude_unset=True)) if own else self.limits


class Settings(Section):
    cluster_id: Word
    kv_prefix: Prefix = "kube-service-exporter"
    services_key_template: Annotated[str, checked_by(parse_template)] = ""
    namespaces: Namespaces = ()
    node_selectors: Annotated[tuple[Selector, ...], one_or_many] = ()
    node_min_count: Annotated[Number, Field(ge=0)] = 1
    catalog: bool = False
    catalog_max_instances: Annotated[Number, Field(ge=1)] = 8
    catalog_checks: bool = False
    manifests: Annotated[tuple[Text, ...], one_or_many] = ()
    api_timeout_seconds: Annotated[Real, Field(gt=0, le=600)] = 20
    max_delete_percent: Annotated[Real, Field(ge=0, le=100)] = 30
    approve: Annotated[tuple[Digest, ...], BeforeValidator(_split_digests)] = ()
    balancers: dict[BalancerName, Balancer] = Field(default={})
    other_classes: Annotated[tuple[Text, ...], one_or_many] = ()
    pools: dict[str, Ranges] = Field(default={})
    weight: Annotated[Number, Field(ge=0, le=10000)] = 100
    config_map_label: Annotated[Selector, Field(min_length=1)] = "app=loadbalancer"
    config_map_cross_namespace: bool = False
    strict: bool = False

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


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """`values` holds the `exporter:` keys without that prefix. Every problem is reported at once."""
    try:
        settings = Settings.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        described = (describe(each, Settings, values) for each in error.errors())
        raise ExporterError(*described, *_conflicts_among(values)) from None
    if problems := list(conflicts(settings)):
        raise ExporterError(*problems)
    return settings


def _conflicts_among(values: Mapping[str, Any]) -> list[str]:
    """The conflicts of balancers and pools, if those two can be read while another setting cannot."""
    try:
        part = Settings.model_validate(
            {"clusterId": "any"} | {key: values[key] for key in ("balancers", "pools") if values.get(key)}
        )
    except ValidationError:
        return []
    return list(conflicts(part))

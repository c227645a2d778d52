"""What a read-only command was asked to plan."""

import os
from dataclasses import dataclass, field

from exporter.config.load import Config, load_config
from exporter.errors import ExporterError
from exporter.kube.snapshots import Overlay, overlay_paths, read_overlay
from exporter.model.published import Published
from exporter.pipeline import Run, read_and_plan


@dataclass(frozen=True)
class Request:
    overrides: list[str]
    manifests: list[str]
    overlay: list[str] = field(default_factory=list)
    overlay_base: list[str] = field(default_factory=list)
    namespace: str = "default"
    offline: bool = False

    def config(self, stack: str | None) -> Config:
        return load_config(stack, self.overrides, manifests=self.manifests)

    def read_overlay(self, *configs: Config) -> Overlay | None:
        paths, base = (
            (self.overlay, self.overlay_base) if self.overlay or self.overlay_base else overlay_paths(os.environ)
        )
        if [*paths, *base, *self.manifests].count("-") > 1:
            raise ExporterError("standard input can be read only once; write the other manifests to a file")
        return read_overlay([config.settings for config in configs], paths, base, self.namespace)

    def run(self, stack: str | None) -> Run:
        config = self.config(stack)
        return self.run_with(config, self.read_overlay(config))

    def run_with(self, config: Config, overlay: Overlay | None) -> Run:
        offline = Published() if self.offline else None
        return read_and_plan(config, overlay=overlay, offline=offline, namespace=self.namespace)

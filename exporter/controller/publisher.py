"""What `watch` does on every change: plan from the caches, write the keys, and then delete and write statuses."""

import contextlib
import logging
import re
import shlex
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from exporter.consul.client import ConsulClient, KeyValue
from exporter.consul.transactions import Outdated
from exporter.controller.caches import ApiSource, FileSource
from exporter.controller.leader import Handover, Leadership
from exporter.controller.reconcile import deleted_names, log_deletions, make_status_changes, unrouted_objects
from exporter.controller.write_through import ConsulMirror, KeyWriter, sparing
from exporter.errors import ExporterError
from exporter.http_clients import Backoff
from exporter.kube.api import KubeApi
from exporter.model.findings import listed, plain
from exporter.model.keys import watch_approval_key
from exporter.model.objects import StatusChange
from exporter.model.published import Change, StackState
from exporter.model.settings import Settings
from exporter.pipeline import Run, plan_snapshot
from exporter.planner.incremental import IncrementalPlanner, newest_part
from exporter.planner.result import Plan
from exporter.stack_config import Config
from exporter.stack_contents import status_changes, wanted_statuses

log = logging.getLogger(__name__)

ATTEMPTS = 3
MOST_KEYS_LOGGED = 3


def approval_key(settings: Settings) -> str:
    return watch_approval_key(settings.kv_prefix, settings.cluster_id)


def _with_approvals(config: Config, stored: KeyValue | None) -> Config:
    digests = re.findall(r"[a-z]+-[0-9a-f]{12}", stored.value.decode(errors="replace")) if stored else []
    approve = (*config.settings.approve, *digests)
    return replace(config, settings=config.settings.model_copy(update={"approve": approve}))


def _approval_command_for(settings: Settings, datacenter: str) -> str:
    """The digests follow it, as its last word."""
    scope = [f"-datacenter={datacenter}"] if datacenter else []
    return shlex.join(["consul", "kv", "put", *scope, approval_key(settings)])


class Publisher:
    """Any thread may use it. Plans are made one at a time, so none is older than the one before."""

    def __init__(
        self,
        config: Config,
        source: ApiSource | FileSource,
        leadership: Leadership,
        window: float,
        mirror: ConsulMirror,
        writer: KeyWriter,
    ) -> None:
        self._source, self._leadership, self._window = source, leadership, window
        self.mirror, self.writer = mirror, writer
        self._lock, self._planner = threading.RLock(), IncrementalPlanner()
        self._config = self._approved = config
        self._approval: KeyValue | None = None
        self.client = ConsulClient(config.consul)
        self._stack: StackState | None = None
        self._term = 0  # in which `_stack` was given
        self._written: dict[str, Change] = {}
        self._latest_changed = threading.Condition()
        self.latest: Run | None = None  # whose keys have been written. None while this process may write nothing
        self.is_closed = False  # the threads that use it then end

    def configure(self, config: Config) -> None:
        """A config that is the same apart from its approvals, and perhaps a rotated token."""
        with self._lock:
            if config.consul != self.client.connection:
                self.client = ConsulClient(config.consul)
            if config.settings != self._config.settings:
                self._config, self._approved = config, _with_approvals(config, self._approval)

    def know(self, recorded: StackState) -> None:
        """Tells it what the state holds."""
        with self._lock:
            command = _approval_command_for(self._config.settings, self._config.datacenter)
            self._stack = replace(recorded, approve_with=command)
            self._term = self._leadership.term

    def forget(self, *, stand_by: bool) -> None:
        with self._lock:
            self._stack, self._written, self._planner = None, {}, IncrementalPlanner()
            self._set_latest(None)
            if stand_by:
                self._source.stand_by()

    def close(self) -> None:
        self.forget(stand_by=False)
        with self._latest_changed:
            self.is_closed = True
            self._latest_changed.notify_all()

    def freshen(self, *, relist: bool) -> None:
        with self._lock:
            if relist:
                self._source.relist()
            self._source.trim()

    @property
    def is_ready(self) -> bool:
        return self._stack is not None and self._leadership.is_leader and self._term == self._leadership.term

    def publish(self) -> Run:
        for _ in range(ATTEMPTS - 1):
            with contextlib.suppress(Outdated):
                return self._publish()
        return self._publish()

    def plan_directly(self) -> Run:
        """From a read of the cluster past the caches. It is never written through: the caches may still be older."""
        with self._lock:
            config, stack, published = self._with_approvals(), self._stack, self.mirror.published
        snapshot = self._source.snapshot(published, cached=False)
        return plan_snapshot(config, snapshot, published, stack, self.client, self._recently_deleted())

    def wait_for_next(self, seen: Run | None, seconds: float | None = None) -> Run | None:
        """`latest`, once it is not the one that was seen, or after that long."""
        with self._latest_changed:
            self._latest_changed.wait_for(lambda: self.latest is not seen or self.is_closed, seconds)
            return self.latest

    @property
    def written(self) -> tuple[Change, ...]:
        """What has been written through since it was last taken."""
        with self._lock:
            return tuple(self._written.values())

    def take_written(self) -> tuple[Change, ...]:
        with self._lock:
            written, self._written = self.written, {}
            return written

    def _publish(self) -> Run:
        with self._lock:
            config, published = self._with_approvals(), self.mirror.published
            snapshot = self._source.snapshot(published, cached=True)
            run = plan_snapshot(
                config, snapshot, published, self._stack, self.client, self._recently_deleted(), self._planner.plan
            )
            if self.is_ready:
                self._note(self.writer.write(self.client, run))
                self._set_latest(None if run.plan.blocked_by("stop", "stop-up") else run)
            return run

    def _set_latest(self, run: Run | None) -> None:
        with self._latest_changed:
            self.latest = run
            self._latest_changed.notify_all()

    def _note(self, written: list[Change]) -> None:
        for change in written:
            self._written.setdefault(change.key, change)
        if written:
            log.info("wrote %s", plain(listed([change.key for change in written], MOST_KEYS_LOGGED)))

    def _with_approvals(self) -> Config:
        if (approval := self.mirror.get(approval_key(self._config.settings))) != self._approval:
            self._approval, self._approved = approval, _with_approvals(self._config, approval)
        return self._approved

    def _recently_deleted(self) -> frozenset[int]:
        return frozenset(self._leadership.record.recently_deleted(time.time(), self._window))


def publish_on_every_change(publisher: Publisher, woken: threading.Event, on_failure: Callable[[], None]) -> None:
    """For a thread of its own. It never waits for more changes: those that come meanwhile share the next plan."""
    backoff = Backoff(0.05, 2)
    while woken.wait() and not publisher.is_closed:
        woken.clear()
        try:
            if publisher.is_ready:
                publisher.publish()
            backoff.failures = 0
        except Exception:  # The main loop makes the same attempt, and reports it and tries again if it fails too.
            on_failure()
            time.sleep(backoff.next_delay())


# What `watch` does once a plan's keys are written: its deletions and its statuses.
#
# Each has a thread of its own, so neither waits for a pause in other tenants' edits, for the engine, or for the other.
# A thread tries each change once. The next pass makes whatever is left, reports a failure, and tries again.

SWEEP_SECONDS = 0.3  # from a change until every status is looked at. By then the agents have had the processor.
PAUSE_SECONDS_PER_OBJECT = 0.25
LONGEST_PAUSE_SECONDS = 1
LONGEST_WAIT_SECONDS = 10


class CachesBehind(ExporterError):
    """They would have something deleted that a direct read keeps."""


def deletions_due(noticed: Collection[float]) -> float:
    """When to delete the objects that were first missed at those times.

    A few go almost at once. While more keep coming they all wait, so that the guard sees a mass deletion whole.
    """
    pause = PAUSE_SECONDS_PER_OBJECT * len(noticed)
    return min(max(noticed) + min(pause, LONGEST_PAUSE_SECONDS), min(noticed) + min(pause, LONGEST_WAIT_SECONDS))


class FollowUp:
    def __init__(
        self, publisher: Publisher, leadership: Leadership, window: float, cluster: Callable[[], KubeApi]
    ) -> None:
        self._publisher, self._leadership, self._window = publisher, leadership, window
        self._deleting = threading.RLock()
        self.cluster = cluster

    def start(self) -> None:
        threading.Thread(target=self._follow_statuses, name="statuses", daemon=True).start()
        threading.Thread(target=self._follow_deletions, name="deletions", daemon=True).start()

    def finish(self) -> None:
        """Waits for a deletion that began before the publisher was closed."""
        with self._deleting:
            return

    def delete(self, run: Run, written: Sequence[Change], *, confirm: bool) -> list[Change]:
        """For a pass, whose update must not run on a plan that is out of date. `written` are the latest writes."""
        with self._deleting:
            confirmed = self._confirmed(run) if confirm else run.plan
            if confirmed is not run.plan:
                raise CachesBehind("the caches were behind the cluster")
            return self._delete(run, confirmed, written)

    def _follow_statuses(self) -> None:
        """Objects that have just changed come first. Looking at all the others takes longer, so changes share it."""
        run, tried = None, dict[str, StatusChange]()
        sweep_at: float | None = None
        while not self._publisher.is_closed:
            run = self._publisher.wait_for_next(run, sweep_at and sweep_at - time.monotonic())
            is_sweep = sweep_at is not None and sweep_at <= time.monotonic()
            writer = self._publisher.writer
            loading = writer.loading
            if is_sweep and not loading:  # The status of a route that is still loading needs another sweep.
                sweep_at = None
            elif is_sweep or sweep_at is None:
                sweep_at = time.monotonic() + SWEEP_SECONDS
            with _left_to_the_next_pass():
                plan = run and (run.plan if is_sweep else newest_part(run.plan))
                due = _known_statuses(plan, writer.skipped, loading, writer.replacing) if plan else []
                untried = [change for change in due if change != tried.get(change.owner)]
                tried = ({} if is_sweep else tried) | {change.owner: change for change in due}
                self._write_statuses(untried)

    def _follow_deletions(self) -> None:
        run, wait = None, None
        noticed: dict[int, float] = {}  # by the object's flags
        tried: set[int] = set()
        while not self._publisher.is_closed:
            run, wait = self._publisher.wait_for_next(run, wait), None
            with _left_to_the_next_pass():
                going, now = self._going(run), time.monotonic()
                tried &= going
                noticed = {flags: noticed.get(flags, now) for flags in going - tried}
                if noticed and (due := deletions_due(noticed.values())) > now:
                    wait = due - now
                elif noticed:
                    tried, noticed = going, {}
                    self._delete_latest()

    def _going(self, run: Run | None) -> set[int]:
        """The flags of the objects that lose a key. An approval is left to a pass, which uses it up."""
        if not run or any(verdict.approved for verdict in run.plan.verdicts):
            return set()
        published = run.inputs.published
        deletions = (change for change in self._publisher.writer.ready(run.plan).changes if change.action == "delete")
        return {published.entries[change.key].flags for change in deletions if not change.owner.startswith("Cluster/")}

    def _delete_latest(self) -> None:
        with self._deleting:  # The plan is chosen inside, so that it is no older than the last that was counted.
            if not (self._publisher.is_ready and (run := self._publisher.latest) and self._going(run)):
                return
            deleted = self._delete(run, self._confirmed(run), self._publisher.written)
        # A pass no longer sees those routes, and the state may never have heard of their objects.
        wanted = {status.subject.owner for status in run.plan.statuses}
        wanted |= {write_back.subject.owner for write_back in run.plan.write_backs}
        wanted |= {status.subject.owner for status in run.plan.gateway_statuses}
        unrouted = sorted(unrouted_objects(run, deleted))
        self._write_statuses([StatusChange(owner, uid) for owner, uid in unrouted if owner not in wanted])

    def _confirmed(self, run: Run) -> Plan:
        """The plan, less the deletions that a direct read of the cluster does not bear out.

        A watch can fall silent unnoticed, and the caches of two kinds are never quite of one moment.
        """
        if not (names := deleted_names(run.plan)):
            return run.plan
        direct = self._publisher.plan_directly().plan
        if direct.blocked_by("stop", "stop-up"):
            raise CachesBehind("the caches were behind the cluster")
        kept = {name for name in names if name in direct.entries or name in direct.instances}
        return sparing(run.plan, run.inputs.published, kept)

    def _delete(self, run: Run, plan: Plan, written: Sequence[Change]) -> list[Change]:
        publisher, earlier = self._publisher, self._leadership.record
        # Beforehand, since this process may not outlive the deletion.
        self._count(earlier, run, [*written, *plan.changes])
        try:
            names = publisher.writer.delete(publisher.client, plan) if deleted_names(plan) else []
        except ExporterError:
            with contextlib.suppress(ExporterError):
                publisher.mirror.reload(publisher.client)
                left = publisher.mirror.published.entries
                done = [change for change in plan.changes if change.action != "delete" or change.key not in left]
                self._count(earlier, run, [*written, *done])
            raise
        log_deletions(names)
        deleted = set(names)
        return [change for change in (*plan.changes, *plan.instance_changes) if change.key in deleted]

    def _count(self, earlier: Handover, run: Run, changes: Sequence[Change]) -> None:
        """Notes the deletions for the guard, and forgets those of objects that have come back."""
        plan = run.plan
        lasting = tuple(change for change in changes if (change.action == "delete") != (change.key in plan.entries))
        after = earlier.after(replace(plan, changes=lasting), run.inputs.published, time.time(), self._window)
        self._leadership.amend(lambda record: replace(record, deleted=after.deleted, held=after.held))

    def _write_statuses(self, changes: Sequence[StatusChange]) -> None:
        if changes and self._publisher.is_ready:
            make_status_changes(self.cluster(), changes)


def _known_statuses(
    plan: Plan, unwritten_keys: Collection[str], loading_keys: Collection[str], replacing_keys: frozenset[str]
) -> list[StatusChange]:
    """Those whose routes are written, and that need no address from a cloud.

    An address also waits to be served, and so do the conditions of a route for which a deleted one may still answer.
    """
    unserved_keys = {*unwritten_keys, *loading_keys}
    unaccepted_keys = {*unwritten_keys, *replacing_keys.intersection(loading_keys)}
    # Leaving out early what is shown already keeps the cost of each plan small.
    statuses = (status for status in plan.statuses if status.addresses != status.subject.status.addresses)
    due = replace(
        plan,
        statuses=tuple(status for status in statuses if status.after_key not in unserved_keys),
        write_backs=tuple(write_back for write_back in plan.write_backs if write_back.after_key not in unserved_keys),
        gateway_statuses=tuple(
            status
            for status in plan.gateway_statuses
            if not status.is_shown and unaccepted_keys.isdisjoint(status.after_keys)
        ),
    )
    return status_changes(tuple(wanted_statuses(due, {})), lambda _reference: None)


@contextlib.contextmanager
def _left_to_the_next_pass() -> Iterator[None]:
    try:
        yield
    except ExporterError as error:
        log.debug("left to the next pass: %s", error)
    except Exception:  # whatever it was, the thread must go on
        log.exception("left to the next pass")

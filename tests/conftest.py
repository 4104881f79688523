import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from pytest_qlora import cli
from pytest_qlora.lab.processes import Forked
from pytest_qlora.lab.workers import Workers, release_engine
from tests.support.project import REPOSITORY, Project

pytest_plugins = ["tests.support.models", "tests.support.projects", "tests.support.chat_server"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-code", action="store_true", help="fail unless each violation code is provoked end to end")
    parser.addoption("--show-codes", action="store_true", help="list the codes provoked end to end, each with a test")


def pytest_configure(config):
    if config.getoption("every_code") or config.getoption("show_codes"):
        from tests.support.provoked import Tally

        config.pluginmanager.register(Tally(config))


@pytest.fixture(scope="session", autouse=True)
def _libraries_stay_imported(tmp_path_factory):
    """Make pytester unload only a test's own modules, because torch and numpy cannot be imported twice."""
    scratch = str(tmp_path_factory.getbasetemp())

    def forget_only_the_tests_own(snapshot):
        for name, module in list(sys.modules.items()):
            namespace = getattr(module, "__dict__", {})
            if (namespace.get("__file__") or "").startswith(scratch) or name.startswith("qlora_user_"):
                del sys.modules[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_only_the_tests_own)
        yield


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that the whole run shares, including all of xdist's workers."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(autouse=True)
def _a_core_for_each_worker(request):
    """Give each xdist worker its own lock for the CPU.

    A cache has one such lock and the workers share a cache, so otherwise only one could run a model at a time. Slow
    tests keep the shared lock, since one of them expects another process to hold it.
    """
    worker, shared = os.environ.get("PYTEST_XDIST_WORKER"), Workers.device_lock.fget

    def own(self):
        return shared(self) if self.machine.uuid else shared(self).with_suffix(f".{worker}")

    with pytest.MonkeyPatch.context() as patch:
        if worker and not request.node.get_closest_marker("slow"):
            patch.setattr(Workers, "device_lock", property(own))
        yield


@pytest.fixture
def project(pytester, monkeypatch, shared_folder, tiny_base):
    """A healthy project with the gain and regression contracts. All such projects share one cache."""
    # pytester gives each test its own home, and a changed environment would restart the fork server.
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(shared_folder))
    monkeypatch.setenv("QLORA_CACHE_DIR", str(shared_folder / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (shared_folder / "candidates").mkdir(exist_ok=True)
    return Project(pytester, tiny_base, shared_folder / "candidates")


@dataclass
class Ran:
    """The exit status and output of a `qlora` command."""

    code: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def codes(self):
        return {violation["code"] for violation in self.json["violations"]}

    @property
    def warned(self):
        return {warning["code"] for warning in self.json["warnings"]}


@pytest.fixture
def qlora(monkeypatch):
    """`qlora(*arguments)` runs the command in this process. The text includes standard error, except with --json."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qlora", *map(str, arguments)])
        out, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors), pytest.raises(SystemExit) as ended:
            cli.main()
        return Ran(ended.value.code or 0, out.getvalue() + errors.getvalue() * ("--json" not in arguments))

    return run


@pytest.fixture
def started(monkeypatch):
    """A list that collects each worker process that is started with `stay=True`, and so outlives its first job."""
    kept, start = [], Forked.__init__

    def noting(self, *arguments, stay=False):
        start(self, *arguments, stay=stay)
        kept.extend([self] * stay)

    monkeypatch.setattr(Forked, "__init__", noting)
    yield kept
    release_engine()


@pytest.fixture
def no_workers(monkeypatch):
    """`with no_workers():` fails the test if the block starts a worker instead of using cached evidence."""

    @contextlib.contextmanager
    def forbidden():
        with monkeypatch.context() as patch:
            patch.setattr(Workers, "_run", lambda self, jobs, locks: pytest.fail(f"measured again: {jobs[0].label}"))
            yield

    return forbidden


@pytest.fixture
def gut(monkeypatch):
    """`gut(JobType, change)` makes that measurement report `change(evidence)`. The cache keeps the real evidence."""

    def replace(kind, change):
        measure_all = Workers.measure_all

        def gutted(self, jobs):
            measured = zip(jobs, measure_all(self, jobs), strict=True)
            return [change(evidence) if isinstance(job, kind) else evidence for job, evidence in measured]

        monkeypatch.setattr(Workers, "measure_all", gutted)

    return replace

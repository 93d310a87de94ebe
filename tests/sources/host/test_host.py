"""Limits and bookkeeping on fixture trees of /proc and /sys; the rest on real processes."""

import os
import shutil
import subprocess
import sys
import textwrap

import msgspec
import pytest

from tests.sources.fake_clock import FakeClock
from trainvitals.pipeline.plugins import Run
from trainvitals.sources.host.cgroup import ControlGroup
from trainvitals.sources.host.source import HostSource

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB, GIB = 1 << 20, 1 << 30
ME = 100
V1_UNLIMITED = 9223372036854771712


class Machine:
    """64 cores and 512 GiB, of which 112 are in use."""

    def __init__(self, root, lists_children=True):
        self.root, self.clock, self._lists_children = root, FakeClock(), lists_children
        self._parents = {}
        self.process(ME, parent=1)
        (root / "proc/self").symlink_to(str(ME))
        self.files("proc", meminfo=f"MemTotal: {512 << 20} kB\nMemAvailable: {400 << 20} kB\n")
        self.files("proc/self", status="Name:\tpython\nCpus_allowed_list:\t0-63\n")

    def files(self, folder, **texts):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (self.root / folder / name.replace("_", ".", folder.startswith("sys"))).write_text(text)

    def process(
        self, pid, parent=ME, cpu_s=0, reaped_s=0, read=0, pss=0, heap=0, started=1, env=""
    ):
        ticks, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
        times = f"{cpu_s * ticks} 0 {reaped_s * ticks} 0"
        self.files(
            f"proc/{pid}",
            stat=f"{pid} (a) b (c) S {parent} {'0 ' * 9}{times} 20 0 1 0 {started} 0 0\n",
            statm=f"999999 {heap // page + 50} 50 0 0 0 0\n",
            io=f"rchar: 5\nread_bytes: {read}\nwrite_bytes: 7\n",
            smaps_rollup=f"[rollup]\nPss: {pss >> 10} kB\nPss_Anon: 1 kB\nSwapPss: 1 kB\n",
            environ=f"A=1\0{env}\0",
        )
        self._parents[pid] = parent
        self._link()

    def end(self, pid):
        shutil.rmtree(self.root / f"proc/{pid}")
        del self._parents[pid]
        self._link()

    def _link(self):
        for pid in self._parents if self._lists_children else ():
            children = [str(child) for child, parent in self._parents.items() if parent == pid]
            self.files(f"proc/{pid}/task/{pid}", children="")
            self.files(f"proc/{pid}/task/{pid + 5000}", children=" ".join(children))

    def cgroup_v2(self, path):
        mount = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
        self.files("proc/self", cgroup=f"0::{path}\n", mountinfo=mount)

    def cgroup_v1(self, path, mounted="/"):
        mounts = "".join(
            f"31 25 0:27 {mounted} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n"
            for name in ("cpuset", "cpu,cpuacct", "memory")
        )
        groups = f"5:memory:{path}\n3:cpu,cpuacct:{path}\n2:cpuset:/\n0::/\n"
        self.files("proc/self", cgroup=groups, mountinfo=mounts)

    def start(self, **facts):
        self.source = HostSource(root=str(self.root))
        self.source._clock = self.clock
        self.source.open(Run(dir=self.root, **facts))
        return self.poll(0)

    def poll(self, after_s=2):
        self.clock.now += after_s
        (event,) = self.source.poll()
        return event


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "LOCAL_RANK")):
            monkeypatch.delenv(name)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def limits(event):
    return event.cpus_allowed, event.memory_limit_bytes, event.memory_charged_bytes


# Limits


def test_with_no_limit_the_machine_is_the_limit(machine):
    event = machine.start()
    assert limits(event) == (64, 512 * GIB, 112 * GIB)
    assert event.oom_kills is None


def test_a_v2_container_has_its_quota_and_its_memory_less_file_cache(machine):
    machine.cgroup_v2("/")
    machine.files(
        "sys/fs/cgroup",
        cpu_max="250000 100000\n",
        memory_max=f"{8 * GIB}\n",
        memory_current=f"{7 * GIB}\n",
        memory_stat=f"file {5 * GIB}\nshmem {GIB}\nactive_file {GIB}\ninactive_file {3 * GIB}\n",
    )
    assert limits(machine.start()) == (2.5, 8 * GIB, 3 * GIB)


def test_a_v2_slurm_task_has_the_limit_and_use_of_its_whole_job(machine):
    machine.cgroup_v2("/slurm/job_7/step_0/task_1")
    machine.files("proc/self", status="Name:\tpython\nCpus_allowed_list:\t4-7,36-39,60\n")
    for group, limit, used in [
        ("slurm", "max", 300),
        ("slurm/job_7", 32 * GIB, 20),
        ("slurm/job_7/step_0", 32 * GIB, 19),
        ("slurm/job_7/step_0/task_1", "max", 9),
    ]:
        machine.files(
            f"sys/fs/cgroup/{group}",
            cpu_max="max 100000\n",
            memory_max=f"{limit}\n",
            memory_current=f"{used * GIB}\n",
            memory_stat="active_file 0\ninactive_file 0\n",
        )
    assert limits(machine.start()) == (9, 32 * GIB, 20 * GIB)


@pytest.mark.parametrize(("mounted", "folder"), [("/", "/docker/abc"), ("/docker/abc", "")])
def test_a_v1_group_is_found_from_the_host_and_from_inside(machine, mounted, folder):
    machine.cgroup_v1("/docker/abc", mounted)
    machine.files(
        f"sys/fs/cgroup/cpu,cpuacct{folder}", cpu_cfs_quota_us="50000", cpu_cfs_period_us="100000"
    )
    machine.files(
        f"sys/fs/cgroup/memory{folder}",
        memory_limit_in_bytes=f"{4 * GIB}\n",
        memory_usage_in_bytes=f"{3 * GIB}\n",
        memory_stat=f"active_file 1\ntotal_active_file {GIB}\ntotal_inactive_file {GIB}\n",
    )
    assert limits(machine.start()) == (0.5, 4 * GIB, GIB)


def test_a_v1_group_without_limits_leaves_the_machines(machine):
    machine.cgroup_v1("/")
    machine.files("sys/fs/cgroup/cpu,cpuacct", cpu_cfs_quota_us="-1", cpu_cfs_period_us="100000")
    machine.files("sys/fs/cgroup/memory", memory_limit_in_bytes=str(V1_UNLIMITED))
    assert limits(machine.start()) == (64, 512 * GIB, 112 * GIB)


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "16384"}, (8, 16 * GIB, None)),
        ({"SLURM_MEM_PER_CPU": "1024"}, (8, 8 * GIB, None)),
        ({"SLURM_MEM_PER_NODE": "0"}, (8, 512 * GIB, 112 * GIB)),
    ],
)
def test_slurm_without_cgroups_is_taken_at_its_word(machine, monkeypatch, memory, expected):
    for name, value in {"SLURM_CPUS_ON_NODE": "8", **memory}.items():
        monkeypatch.setenv(name, value)
    assert limits(machine.start()) == expected


def test_a_limit_that_changes_is_followed(machine):
    machine.cgroup_v2("/")
    machine.start()
    machine.files("sys/fs/cgroup", cpu_max="400000 100000\n")
    assert machine.poll(30).cpus_allowed == 4


@pytest.mark.parametrize(
    ("version", "folder", "file"),
    [("cgroup_v2", "job", "memory_events"), ("cgroup_v1", "memory/job/task", "memory_oom_control")],
)
def test_kills_for_memory_count_from_the_first_poll(machine, version, folder, file):
    getattr(machine, version)("/job/task")
    machine.files(f"sys/fs/cgroup/{folder}", **{file: "oom_kill_disable 0\noom_kill 2\n"})
    assert machine.start().oom_kills == 0
    machine.files(f"sys/fs/cgroup/{folder}", **{file: "oom_kill_disable 0\noom_kill 3\n"})
    assert machine.poll().oom_kills == 1
    assert ControlGroup(machine.root).oom_kills() == 3


def test_without_control_groups_there_is_no_kill_count(tmp_path):
    assert ControlGroup(tmp_path).oom_kills() is None


# The process tree


@pytest.mark.parametrize("lists_children", [True, False])
def test_the_tree_is_the_job_and_not_the_machine(tmp_path, lists_children):
    machine = Machine(tmp_path, lists_children)
    machine.process(ME, parent=1, cpu_s=50, read=900)
    first = machine.start()
    assert (first.cpus_used, first.disk_read_bytes, first.disk_read_bytes_per_s) == (None, 0, None)
    machine.process(ME, parent=1, cpu_s=52, read=1000, pss=100 * MIB)
    machine.process(101, cpu_s=2, read=200, pss=20 * MIB)
    machine.process(102, parent=101, cpu_s=1, read=300, pss=3 * MIB)
    machine.process(200, parent=1, cpu_s=99, read=999, pss=GIB)
    event = machine.poll()
    assert (event.processes, event.cpus_used, event.memory_used_bytes) == (3, 2.5, 123 * MIB)
    assert (event.disk_read_bytes, event.disk_read_bytes_per_s) == (600, 300)


def test_a_worker_that_ends_is_counted_to_its_end_and_once(machine):
    machine.process(101, cpu_s=40, read=4000)
    machine.start()
    machine.end(101)
    machine.process(ME, parent=1, cpu_s=2, reaped_s=41, read=4100)
    event = machine.poll()
    assert (event.cpus_used, event.disk_read_bytes) == (1.5, 100)


def test_a_worker_that_ends_during_a_poll_causes_no_spike(machine, monkeypatch):
    machine.process(101, cpu_s=40)
    machine.start()
    table = machine.source._table
    usage = table.usage

    def end_as_it_is_read(pid):
        if pid == 101:
            machine.end(101)
            machine.process(ME, parent=1, reaped_s=42)
        return usage(pid)

    monkeypatch.setattr(table, "usage", end_as_it_is_read)
    assert [machine.poll().cpus_used, machine.poll().cpus_used] == [1, 0]


def test_a_process_that_leaves_the_tree_takes_nothing_back(machine):
    machine.process(101, cpu_s=40)
    machine.start()
    machine.process(101, parent=1, cpu_s=41)
    machine.process(ME, parent=1, cpu_s=2)
    assert machine.poll().cpus_used == 1


def test_a_reused_process_id_is_a_new_process(machine):
    machine.process(101, cpu_s=40)
    machine.start()
    machine.process(101, cpu_s=2, started=9)
    assert machine.poll().cpus_used == 1


def test_other_ranks_and_their_workers_are_left_out_even_as_they_end(machine):
    machine.start()
    machine.process(101, cpu_s=2, env="LOCAL_RANK=0")
    machine.process(110, cpu_s=30, env="LOCAL_RANK=1")
    machine.process(111, parent=110, cpu_s=30, env="LOCAL_RANK=1")
    event = machine.poll()
    assert (event.processes, event.cpus_used) == (2, 1)
    machine.end(111)
    machine.end(110)
    machine.process(ME, parent=1, reaped_s=70, read=5000)
    assert machine.poll().cpus_used is None
    event = machine.poll()
    assert (event.cpus_used, event.disk_read_bytes) == (0, 0)


def test_a_later_rank_keeps_its_own_workers(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    machine.process(101, env="LOCAL_RANK=1")
    assert machine.start().processes == 2


def test_the_launcher_counts_every_rank_and_not_itself(machine):
    machine.start(is_launcher=True)
    machine.process(ME, parent=1, cpu_s=9, pss=GIB)
    machine.process(101, cpu_s=2, pss=MIB)
    machine.process(110, cpu_s=2, pss=MIB, env="LOCAL_RANK=1")
    event = machine.poll()
    assert (event.processes, event.cpus_used, event.memory_used_bytes) == (2, 2, 2 * MIB)
    machine.end(101)
    machine.end(110)
    machine.process(ME, parent=1, cpu_s=9, reaped_s=5, pss=GIB)
    event = machine.poll()
    assert (event.processes, event.cpus_used, event.memory_used_bytes) == (0, 0.5, None)


def test_too_short_an_interval_gives_no_rate_and_loses_no_time(machine):
    machine.start()
    machine.process(ME, parent=1, cpu_s=1)
    assert machine.poll(0.01).cpus_used is None
    assert machine.poll(1.99).cpus_used == 0.5


def test_what_the_kernel_does_not_offer_is_absent(machine):
    (machine.root / "proc/self/io").unlink()
    (machine.root / "proc/self/smaps_rollup").unlink()
    machine.start()
    event = machine.poll()
    assert (event.disk_read_bytes, event.memory_used_bytes, event.cpus_used) == (None, None, 0)


def test_an_old_kernel_gives_memory_from_the_long_form(machine):
    (machine.root / "proc/self/smaps_rollup").unlink()
    machine.files("proc/self", smaps="a\nPss:   4 kB\nSwapPss: 9 kB\nb\nPss:   8 kB\n")
    assert machine.start().memory_used_bytes == 12 << 10


def test_between_exact_readings_memory_moves_with_the_heaps(machine):
    machine.process(ME, parent=1, pss=100 * MIB, heap=60 * MIB)
    machine.start()
    machine.process(ME, parent=1, pss=150 * MIB, heap=70 * MIB)
    assert machine.poll().memory_used_bytes == 110 * MIB
    assert machine.poll(60).memory_used_bytes == 150 * MIB


def test_exact_readings_are_rarer_only_while_the_heaps_foretell_them(machine):
    def after(seconds, pss):
        machine.process(ME, parent=1, pss=pss * MIB, heap=60 * MIB)
        return machine.poll(seconds).memory_used_bytes / MIB

    machine.process(ME, parent=1, pss=1000 * MIB, heap=60 * MIB)
    machine.start()
    assert after(60, 1005) == 1005
    assert after(180, 1500) == 1005
    assert after(60, 1500) == 1500
    assert after(60, 2000) == 2000


def test_exact_readings_of_a_huge_process_take_a_thousandth_of_the_time(machine, monkeypatch):
    machine.start()
    spent = FakeClock()
    machine.source._memory._cpu_clock = spent

    def slow_reading(pid):
        spent.now += 0.5
        return GIB

    monkeypatch.setattr(machine.source._table, "memory_share", slow_reading)
    began = spent.now
    figures = [machine.poll(20).memory_used_bytes for _ in range(500)]
    assert 9 <= spent.now - began <= 10.6
    assert set(figures[2:]) == {GIB}


# Real processes

SCRIPT = """
import os, subprocess, sys, time
from pathlib import Path
import msgspec
from trainvitals.pipeline.plugins import Run
from trainvitals.sources.host.source import HostSource

source = HostSource(sys.argv[1])
seconds = [0]
source._clock = lambda: seconds[0]
source.open(Run(dir=Path()))

def poll():
    seconds[0] += 1
    print(msgspec.json.encode(source.poll()[0]).decode(), flush=True)

def fork(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid
"""


@pytest.fixture(params=["proc", "psutil"])
def polls(request, tmp_path):
    """Runs a script. With a root that has no /proc it takes the path of macOS and Windows."""

    def run(body):
        root = "/" if request.param == "proc" else tmp_path
        command = [sys.executable, "-c", SCRIPT + textwrap.dedent(body), root]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=60)
        assert (result.returncode, result.stderr) == (0, "")
        return [msgspec.json.decode(line) for line in result.stdout.splitlines()]

    return run


def test_pages_shared_with_forked_workers_count_once(polls):
    before, after = polls("""
        poll()
        data = b"x" * (100 << 20)
        hold, _ = pipe = os.pipe()
        for _ in range(3):
            fork(lambda: (os.close(pipe[1]), os.read(hold, 1)))
        poll()
    """)
    assert after["processes"] == 4
    assert 90 * MIB < after["memory_used_bytes"] - before["memory_used_bytes"] < 140 * MIB
    assert after["cpus_allowed"] >= 1
    assert after["memory_used_bytes"] < after["memory_limit_bytes"]


def test_a_worker_that_lives_between_two_polls_is_counted(polls):
    _, event = polls("""
        def work():
            while time.process_time() < 0.4:
                pass
        poll()
        os.waitpid(fork(work), 0)
        poll()
    """)
    assert 0.36 < event["cpus_used"] < 0.6


def test_a_rank_started_as_lightning_starts_it_is_left_out(polls):
    (event,) = polls("""
        def start(**variables):
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            child = subprocess.Popen("echo; read line", shell=True, env=variables, **pipes)
            child.stdout.readline()
            return child
        children = start(LOCAL_RANK="1"), start(LOCAL_RANK="0"), start()
        poll()
    """)
    assert event["processes"] == 3

"""Tests of `ForkRunner`. Each runs in a new interpreter, because a runner forks and may exit its own process."""

import signal
import sys
import textwrap

import pytest
from support import ROOT, run_command

# A task is a Python expression. A fork's state counts as changed once `changes` is not empty.
PREAMBLE = """
import contextlib, os, random, signal, threading, time
from pallas_aot.compiler.worker.isolation.fork_runner import ForkRunner

TIMEOUT_SECONDS = 60
changes, preloaded = [], []
runner = ForkRunner(lambda task: eval(task), lambda: not changes, contextlib.nullcontext)

def run_task(task, timeout=TIMEOUT_SECONDS):
    return runner.run_task(task, timeout)

def preload(action):
    runner.preload_if_fork_safe(lambda: preloaded.append(action()), TIMEOUT_SECONDS)
"""
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux preloads")


def run_script(script, status=0):
    return run_command(sys.executable, "-c", PREAMBLE + textwrap.dedent(script), cwd=ROOT, status=status)


def test_run_task_with_unchanged_state_reuses_fork():
    output = run_script("print(os.getpid(), run_task('os.getpid()'), run_task('os.getpid()'))").stdout
    parent_pid, first_pid, second_pid = output.split()
    assert first_pid != parent_pid
    assert second_pid == first_pid


def test_run_task_after_state_change_starts_from_original_state():
    assert (
        run_script("print([run_task('changes.append(0) or len(changes)') for _ in range(3)])").stdout == "[1, 1, 1]\n"
    )


def test_run_task_keeps_seed_of_random_module():
    output = run_script("random.seed(0); print(run_task('random.random()'), random.random())").stdout
    fork_value, parent_value = output.split()
    assert fork_value == parent_value


def test_run_task_with_buffered_output_prints_each_line_once():
    assert run_script("print('parent'); run_task('print(\"fork\")')").stdout == "parent\nfork\n"


@pytest.mark.parametrize(
    ("task", "status"),
    [
        ("os._exit(3)", 3),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        pytest.param("os._exit(118)", 118, id="status-that-signals-state-change"),
    ],
)
def test_run_task_when_fork_exits_exits_with_same_status(task, status):
    run_script(f"run_task('0'); run_task({task!r})", status=status)


def test_run_task_when_task_raises_prints_traceback():
    assert "ZeroDivisionError" in run_script("run_task('1 / 0')", status=1).stderr


def test_run_task_after_timeout_exits_with_sigalrm():
    run_script("run_task('time.sleep(TIMEOUT_SECONDS)', timeout=1)", status=-signal.SIGALRM)


def test_run_task_cancels_alarm_of_parent():
    script = "run_task('0'); signal.alarm(TIMEOUT_SECONDS); run_task('0'); print(signal.alarm(0))"
    assert run_script(script).stdout == "0\n"


@requires_linux
def test_preload_with_fork_safe_action_is_visible_to_tasks():
    assert run_script("preload(int); print(run_task('len(preloaded)'))").stdout == "1\n"


@requires_linux
@pytest.mark.parametrize(
    "action", ["open(os.devnull)", "threading.Thread(target=time.sleep, args=[TIMEOUT_SECONDS], daemon=True).start()"]
)
def test_preload_action_that_leaves_open_file_or_thread_is_discarded(action):
    assert run_script(f"preload(lambda: {action}); print(run_task('len(preloaded)'))").stdout == "0\n"


@requires_linux
def test_preload_when_action_exits_exits_with_same_status():
    run_script("preload(lambda: os._exit(3))", status=3)

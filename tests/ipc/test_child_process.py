"""Tests of `ChildProcess`, with a child that executes the Python code that it receives."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pallas_aot.ipc.child_process import ChildExitError, ChildProcess, format_exit_status

SERVER_SOURCE = """
import os, pathlib, signal, subprocess, sys
from pallas_aot.ipc.channel import Channel

def main():
    channel = Channel.connect_to_parent()
    while (expression := channel.receive()) is not None:
        channel.send(eval(expression))
    pathlib.Path(__file__).with_name("stopped").touch()
"""
MAX_OUTPUT_BYTES = 2**16


@pytest.fixture
def start_child(tmp_path, monkeypatch):
    """A function that starts a `ChildProcess`, which is closed after the test."""
    (tmp_path / "eval_server.py").write_text(SERVER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    children = []

    def start_child(module="eval_server", **options):
        children.append(ChildProcess(module, capture_output=True, **options))
        return children[-1]

    yield start_child
    for child in children:
        child.close()


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


def test_send_request_with_printing_child_returns_response(start_child):
    assert start_child().send_request("print('not a pickle', flush=True) or 1 + 1") == 2


def test_take_output_called_twice_returns_only_new_output(start_child):
    child = start_child()
    outputs = []
    for text in "a longer line", "short":
        child.send_request(f"print({text!r}, flush=True)")
        outputs.append(child.take_output())
    assert outputs == ["a longer line\n", "short\n"]


def test_take_output_with_long_output_returns_tail(start_child):
    child = start_child()
    child.send_request(f"print('a' + 'b' * {MAX_OUTPUT_BYTES}, end='', flush=True)")
    assert child.take_output() == "b" * MAX_OUTPUT_BYTES


def test_child_with_explicit_interpreter_does_not_inherit_import_path(start_child):
    with pytest.raises(ChildExitError) as raised:
        start_child(python=sys.executable).receive()
    assert "No module named 'eval_server'" in raised.value.output


def test_child_with_env_does_not_inherit_variables(start_child, monkeypatch):
    monkeypatch.setenv("INHERITED", "1")
    child = start_child(env={"EXPLICIT": "2"})
    assert child.send_request("os.getenv('INHERITED'), os.getenv('EXPLICIT')") == (None, "2")


@pytest.mark.parametrize(
    ("expression", "status"), [("os._exit(3)", 3), ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL)]
)
def test_send_request_when_child_exits_raises_status_and_output(start_child, expression, status):
    with pytest.raises(ChildExitError) as raised:
        start_child().send_request(f"print('last line', flush=True) or {expression}")
    assert (raised.value.status, raised.value.output) == (status, "last line\n")


def test_send_request_with_unreadable_response_stops_child(start_child):
    child = start_child()
    with pytest.raises(ChildExitError):
        child.send_request("channel.outgoing.write(b'\\xff')")
    assert not child.is_running()


def test_send_request_after_close_raises_child_exit_error(start_child):
    child = start_child()
    child.close()
    with pytest.raises(ChildExitError):
        child.send_request("1")


def test_send_request_when_interrupted_kills_child(start_child, monkeypatch):
    def raise_interrupt(_channel):
        raise KeyboardInterrupt

    child = start_child()
    monkeypatch.setattr("pallas_aot.ipc.channel.Channel.receive", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        child.send_request("1")
    assert not child.is_running()


def test_restart_with_running_child_replaces_child(start_child):
    child = start_child()
    first_pid = child.send_request("os.getpid()")
    child.restart()
    assert child.send_request("os.getpid()") != first_pid
    with pytest.raises(ProcessLookupError):
        os.kill(first_pid, 0)


def test_stop_if_idle_without_request_waits_for_clean_exit(start_child, tmp_path):
    child = start_child()
    child.stop_if_idle(None)
    assert (tmp_path / "stopped").exists()
    assert not child.is_running()


def test_stop_if_idle_during_request_leaves_child_running(start_child, fifo):
    child = start_child()
    with ThreadPoolExecutor(1) as executor:
        response = executor.submit(child.send_request, f"open({str(fifo)!r}).read()")
        with fifo.open("w") as writer:  # Opening blocks until the child is handling the request.
            child.stop_if_idle(None)
            writer.write("response")
    assert response.result() == "response"
    assert child.is_running()


def test_kill_during_request_raises_in_waiting_thread(start_child, fifo):
    child = start_child()
    with ThreadPoolExecutor(1) as executor:
        response = executor.submit(child.send_request, f"open({str(fifo)!r}).read()")
        with fifo.open("w"):
            child.kill()
            assert response.exception().status == -signal.SIGKILL


def test_close_with_detached_child_kills_descendants(start_child, fifo):
    child = start_child(detached=True)
    command = ["sh", "-c", "echo started; sleep 60; echo survived"]
    child.send(f"subprocess.Popen({command}, stdout=open({str(fifo)!r}, 'w')).pid")
    with fifo.open() as reader:
        assert reader.readline() == "started\n"
        child.close()
        assert reader.read() == ""


def test_forked_parent_starts_own_child_process_instead_of_sharing_original(start_child):
    """The fork happens in a child process, because the test process may have threads."""
    script = """
from pallas_aot.ipc.child_process import ChildProcess
child = ChildProcess("eval_server")
original_pid = child.send_request("os.getpid()")
if not os.fork():
    was_running = child.is_running()
    child.restart()
    is_separate = child.send_request("os.getpid()") != original_pid
    child.close()
    os._exit(0 if is_separate and not was_running else 1)
fork_status = os.wait()[1]
is_original_alive = child.send_request("os.getpid()") == original_pid
child.close()
"""
    parent = start_child()
    parent.send_request(f"exec({script!r}, globals())")
    assert parent.send_request("fork_status") == 0
    assert parent.send_request("is_original_alive")


@pytest.mark.parametrize(("status", "expected"), [(3, "exit status 3"), (-signal.SIGKILL, "signal 9 (Killed")])
def test_format_exit_status_names_status_or_signal(status, expected):
    assert format_exit_status(status).startswith(expected)

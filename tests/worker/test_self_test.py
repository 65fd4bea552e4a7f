"""A cluster's worker tells a job's failure only once it knows that its machine is not the cause."""

import asyncio
from unittest import mock

import pytest

from tlpool.core import gpus, messages
from tlpool.fleet import self_test
from tlpool.results import Status
from tlpool.worker import main

CALL = self_test.call(gpus.resolve("cpu"))
WELL, BADLY = messages.Outcome(Status.BUILT), messages.Outcome(Status.FAILED, "cannot unpickle")


def told(monkeypatch, tmp_path, job, trial):
    """What the worker says of two jobs in turn, and how many self-tests it begins."""
    events, trials = [], []

    async def elaborate(command):
        outcome = job
        if command.id > 1:
            trials.append(command)
            outcome = trial
        if isinstance(outcome, Exception):
            raise outcome
        return messages.Elaborated(command.id, outcome)

    async def run():
        supervisor = mock.Mock(scratch=tmp_path, tell=events.append)
        worker = main.Worker(messages.Start("node", True, CALL), supervisor)
        for number in (0, 1):
            await worker._do(messages.Elaborate(number, 0, 60, CALL))

    monkeypatch.setattr(main, "Tasks", lambda *_: mock.Mock(elaborate=elaborate))
    asyncio.run(run())
    return [type(event) for event in events], len(trials)


@pytest.mark.parametrize("fault", [BADLY, ValueError("an answer that tlpool did not expect")])
def test_a_node_that_fails_every_job_takes_none_with_it(monkeypatch, tmp_path, fault):
    assert set(told(monkeypatch, tmp_path, fault, fault)[0]) == {messages.Broken}


@pytest.mark.parametrize(
    ("job", "event", "trials"),
    [(WELL, messages.Elaborated, 0), (BADLY, messages.Elaborated, 1), (ValueError(), messages.Lost, 2)],
)
def test_a_sound_node_tells_each_result_and_tests_itself_only_in_doubt(
    monkeypatch, tmp_path, job, event, trials
):
    assert told(monkeypatch, tmp_path, job, WELL) == ([event] * 2, trials)

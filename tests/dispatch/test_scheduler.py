import random
from collections import Counter

import pytest

from tlpool.dispatch import scheduler
from tlpool.dispatch.scheduler import Assign, Drop, Finish, GiveUp, Scheduler, Stop

GPUS = ("H100", "A100", "L4")


class World:
    """Plays the workers at random, and checks each decision as it is made."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scheduler = Scheduler()
        self.workers = {}
        self.running = {}
        self.publishing = {}
        self.jobs = {}
        self.poison = set()
        self.cached = set()
        self.ended = Counter()
        self.given_up = set()
        self.serial = 0

    def add_worker(self, gpus=None):
        self.serial += 1
        name = f"w{self.serial}"
        self.workers[name] = gpus or self.random.sample(GPUS, self.random.randint(1, 2))
        self.scheduler.set_worker(name, self.workers[name], self.random.randint(1, 3))

    def kill_worker(self, name):
        self.scheduler.remove_worker(name, "died")
        self.running = {task: run for task, run in self.running.items() if run.worker != name}
        return self.workers.pop(name)

    def submit(self):
        job, gpu = len(self.jobs), self.random.choice(GPUS)
        self.jobs[job] = gpu, [f"{gpu}/{self.random.randrange(30)}" for _ in range(self.random.randrange(4))]
        if self.random.random() < 0.03:
            self.poison.add(job)
        self.scheduler.submit(job, gpu, self.random.randint(-1, 1))

    def cancel(self):
        if live := [job for job in self.jobs if not self.ended[job]]:
            self.ended[job := self.random.choice(live)] += 1
            self.scheduler.cancel(job)

    def advance(self):
        if self.publishing and (not self.running or self.random.random() < 0.3):
            task = self.random.choice(list(self.publishing))
            self.cached.add(self.publishing.pop(task))
            self.scheduler.built(task)
        elif self.running:
            run = self.running.pop(self.random.choice(list(self.running)))
            if run.task in self.poison:
                self.add_worker(self.kill_worker(run.worker))
            elif run.key is None:
                self.scheduler.elaborated(
                    run.task, [key for key in self.jobs[run.task][1] if key not in self.cached]
                )
            elif self.random.random() < 0.3:
                self.scheduler.mark_waiting(run.task)
                self.running[run.task] = run
            else:
                self.scheduler.delivered(run.task)
                self.publishing[run.task] = run.key

    def fault(self):
        if self.running and self.random.random() < 0.5:
            self.scheduler.lost(self.running.pop(self.random.choice(list(self.running))).task, "killed")
        elif self.workers:
            self.kill_worker(self.random.choice(list(self.workers)))

    def decide(self):
        while decisions := self.scheduler.decide():
            for decision in decisions:
                self.check(decision)

    def check(self, decision):
        match decision:
            case Assign(worker, task, key):
                assert (key.partition("/")[0] if key else self.jobs[task][0]) in self.workers[worker]
                assert task not in self.running
                live = [*(run.key for run in self.running.values()), *self.publishing.values()]
                assert key is None or key not in live
                self.running[task] = decision
            case Stop(_, task):
                self.running.pop(task, None)
            case Drop(task, _):
                self.publishing.pop(task, None)
            case GiveUp(task, key, _):
                self.given_up.add(key or task)
                self.scheduler.built(task) if key else self.scheduler.elaborated(task, [])
            case Finish(job):
                self.ended[job] += 1
                assert job in self.given_up or set(self.jobs[job][1]) <= self.cached | self.given_up

    def play(self, faults):
        moves = (
            [self.submit] * 4 + [self.advance] * 10 + [self.cancel, self.add_worker] + [self.fault] * faults
        )
        for _ in range(400):
            self.random.choice(moves)()
            self.decide()
        self.add_worker(GPUS)
        self.decide()
        while self.running or self.publishing:
            self.advance()
            self.decide()


@pytest.mark.parametrize("seed", range(60))
def test_one_result_a_job_one_live_build_a_key_and_never_the_wrong_type(seed):
    world = World(seed)
    world.play(faults=2)
    assert world.ended == dict.fromkeys(world.jobs, 1)
    assert not world.scheduler.queued()
    assert not any(world.scheduler.load().values())


@pytest.mark.parametrize("seed", range(30))
def test_only_jobs_that_kill_their_workers_are_given_up(seed):
    world = World(seed)
    world.play(faults=0)
    assert world.given_up <= world.poison


class Clockwork:
    """Workers whose cores each end a task in a tick. One dies in the tick that it runs a guilty task."""

    def __init__(self, jobs, cores, workers=1, guilty=()):
        self.queue, self.cores, self.guilty = Scheduler(), cores, guilty
        self.held = {f"w{number}": [] for number in range(workers)}
        self.given_up, self.finished, self.deaths = [], [], 0
        for name in self.held:
            self.queue.set_worker(name, ["H100"], cores)
        for job in range(jobs):
            self.queue.submit(job, "H100", 0)
        self.decide()

    def decide(self):
        while decisions := self.queue.decide():
            for decision in decisions:
                match decision:
                    case Assign(worker, task):
                        self.held[worker].append(decision)
                    case GiveUp(task):
                        self.given_up.append(task)
                        self.queue.elaborated(task, [])
                    case Finish(job):
                        self.finished.append(job)

    def kill(self, name):
        self.deaths += 1
        self.held[name] = []
        self.queue.remove_worker(name, "died")
        self.queue.set_worker(name, ["H100"], self.cores)
        self.decide()

    def ticks_to_the_end(self):
        ticks = 0
        while any(self.held.values()):
            ticks += 1
            for name, running in [(name, held[: self.cores]) for name, held in self.held.items()]:
                if any(run.task in self.guilty for run in running):
                    self.kill(name)
                    continue
                for run in running:
                    self.held[name].remove(run)
                    if run.key:
                        self.queue.built(run.task)
                    else:
                        self.queue.elaborated(run.task, [f"key {run.task}"])
                    self.decide()
        return ticks


def test_after_two_deaths_that_no_job_caused_every_core_still_has_work():
    world = Clockwork(jobs=48, cores=16)
    world.kill("w0")
    world.kill("w0")
    assert len(world.held["w0"]) >= 16
    assert world.ticks_to_the_end() <= Clockwork(jobs=48, cores=16).ticks_to_the_end() + 1
    assert (sorted(world.finished), world.given_up) == (list(range(48)), [])


@pytest.mark.parametrize("guilty", [0, 7, 23, 47])
@pytest.mark.parametrize(("jobs", "workers"), [(48, 1), (400, 1), (192, 4)])
def test_a_job_that_kills_workers_is_found_by_halving_while_the_rest_run_side_by_side(jobs, workers, guilty):
    world = Clockwork(jobs, 16, workers, {guilty})
    delay = world.ticks_to_the_end() - Clockwork(jobs, 16, workers).ticks_to_the_end()
    assert (sorted(world.finished), world.given_up) == (list(range(jobs)), [guilty])
    assert world.deaths <= 9  # one, six that halve 48 down to 1, and two alone
    assert delay <= 2 * 9 + 4  # one at a time, the 47 innocent would take 94 ticks


def test_a_job_is_given_up_only_after_two_losses_alone_however_many_it_shared():
    world = Clockwork(jobs=48, cores=16)
    while len(world.held["w0"]) > 1:
        world.kill("w0")
    alone = world.held["w0"][0].task
    world.kill("w0")
    assert not world.given_up
    world.guilty = {alone}
    deaths = world.deaths
    world.ticks_to_the_end()
    assert (world.given_up, world.deaths) == ([alone], deaths + 1)


def test_one_worker_drains_for_a_suspect_and_the_others_go_on():
    world = Clockwork(jobs=1, cores=1)
    world.kill("w0")
    world.queue.remove_worker("w0", "died")  # job 0 is now to run alone
    queue = world.queue
    for job in range(1, 7):
        queue.submit(job, "H100", priority=1)
    for name in "ab":
        queue.set_worker(name, ["H100"], 1)
    held = {run.task: run.worker for run in queue.decide()}
    for job in range(7, 20):
        queue.submit(job, "H100", priority=0)
    started = []
    for job in held:
        queue.elaborated(job, [])
        started += runs(queue.decide())
    (suspect,) = (run for run in started if run.task == 0)
    assert sorted(queue.load().values()) == [1, scheduler.WINDOW]
    assert queue.load()[suspect.worker] == 1
    assert started.index(suspect) > 0


def runs(decisions):
    return [decision for decision in decisions if isinstance(decision, Assign)]


def test_higher_priority_goes_first_and_a_worker_holds_a_bounded_window():
    queue = Scheduler()
    for job in range(10):
        queue.submit(job, "H100", priority=job // 9)
    queue.set_worker("w", ["H100"], 1)
    assert [run.task for run in queue.decide()] == [9, *range(scheduler.WINDOW - 1)]
    queue.mark_waiting(9)
    assert not queue.decide(feed=False)
    assert len(queue.decide()) == 1


def test_a_shared_build_goes_on_while_any_job_waits():
    queue = Scheduler()
    queue.set_worker("w", ["H100"], 1)
    for job in (0, 1):
        queue.submit(job, "H100", 0)
        queue.decide()
        queue.elaborated(job, ["key"])
        if job == 0:
            (build,) = runs(queue.decide())
    queue.decide()
    queue.cancel(0)
    assert queue.decide() == []
    queue.cancel(1)
    assert queue.decide() == [Stop("w", build.task), Drop(build.task, "key")]

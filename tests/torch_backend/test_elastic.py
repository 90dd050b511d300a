"""`Elastic` in real processes. Each test's ranks run the function above it."""

import itertools
import os
import signal
import time

import pytest
import torch
from torch import nn

from aiocomm import blocking
from aiocomm.torch import Elastic
from benchmarks import elastic_chaos
from benchmarks.elastic_chaos import FORKING, Job, OneProcess, Training, undisturbed
from tests.helpers import pretend_hosts


def assert_identical(results):
    assert len(results) > 1
    for one, other in itertools.pairwise(results):
        torch.testing.assert_close(one, other, rtol=0, atol=0)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def await_newcomer(job):
    while not job.group.allgather(torch.tensor(job.group.newcomers_waiting)).result().any():
        time.sleep(0.002)


def test_every_kind_of_fault_in_turn_leaves_one_processs_weights():
    faults = [fault for fault in elastic_chaos.FAULTS if fault != "freeze"]
    steps, _ = elastic_chaos.run(faults, seed=1)
    assert steps > len(faults)


class Counter:
    def __init__(self):
        self.loads = 0

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        self.loads += 1


def fail_alone_once(job, others_finished):
    """The last operation of this rank's next `sync` succeeds for the others, and fails here."""
    allreduce = job.group.allreduce

    def failing(x, op="sum", **options):
        work = allreduce(x, op, **options)
        if op != "max":
            return work
        work.result()
        assert others_finished.wait(30)
        del job.group.allreduce
        job.group.abort()
        return job.group.barrier()

    job.group.allreduce = failing


def finish_unevenly(_, options, finished, leader_dies):
    training, counter, failures = Training(options["rank"]), Counter(), 0
    with Elastic(*training.objects, counter, **options) as job:
        for step in job.steps(6):
            training.backward(job, step)
            if step == 3 and options["rank"] < 2 and not failures:
                counter.loads = 0
                fail_alone_once(job, finished)
            if not job.sync():
                failures += 1
                continue
            training.update()
            if step == 3 and options["rank"] == 2:
                counter.loads = 0
                finished.set()
                if leader_dies:
                    die()
    return training.model.state_dict(), counter.loads


@pytest.mark.parametrize("leader_dies", [False, True])
def test_a_step_that_only_one_rank_finishes(leader_dies):
    with Job(3, finish_unevenly, FORKING.Event(), leader_dies) as job:
        weights, loads = zip(*filter(None, job.results()), strict=True)
    assert_identical(weights)
    torch.testing.assert_close(weights[0], undisturbed(Training(), 6), rtol=0, atol=1e-12)
    assert loads == ((0, 0) if leader_dies else (1, 1, 0))  # Those that agree are sent nothing.


def freeze_once(process, options):
    training = Training(options["rank"])
    with Elastic(*training.objects, **options) as job:
        for step in job.steps(5):
            if step == 2 and job.world_size == 3:
                if job.rank == 1:
                    os.kill(os.getpid(), signal.SIGSTOP)
                else:
                    job.group.barrier(timeout=0.1).exception()
                    job.group.recover().result()
            elif step == 3 and job.world_size == 2:
                process.step.value = step
                await_newcomer(job)
            training.backward(job, step)
            if job.sync():
                training.update()
    return training.model.state_dict()


def test_a_rank_that_was_frozen_and_left_out_joins_again():
    with Job(3, freeze_once) as job:
        elastic_chaos.until(lambda: job.processes[0].step.value == 3, job)
        job.processes[1].signal(signal.SIGCONT)
        assert_identical(weights := job.results())
    torch.testing.assert_close(weights[0], undisturbed(Training(), 5), rtol=0, atol=1e-12)


class Recipe:
    """A way to train, on a `job` or alone. The ranks' first weights and bucket sizes all differ."""

    tolerance = 1e-12

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()
        self.objects = [self.model, self.optimizer]

    def make_model(self):
        return elastic_chaos.Model().double()

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.05, weight_decay=0.1)

    def loss(self, job, step, rows):
        x, y = torch.randint(11, (2, rows), generator=torch.Generator().manual_seed(step * 100 + rows))
        share = job.share(rows)
        return nn.functional.cross_entropy(self.model(x[share]), y[share])

    def backward(self, job, step):
        self.optimizer.zero_grad()
        self.loss(job, step, 5).backward()

    def update(self, step):
        self.optimizer.step()


class BackwardTwiceWithoutNoSync(Recipe):
    def backward(self, job, step):
        super().backward(job, step)
        self.loss(job, step, 5 if step % 2 else 1).backward()


class ZeroedAfterTheUpdate(Recipe):
    """Weight decay goes on for a parameter whose gradient is zeros, but not for one that has none."""

    def backward(self, job, step):
        self.loss(job, step, 4).backward()
        if step == 0:
            self.model.unused.weight.sum().backward()

    def update(self, step):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class AccumulatedOverSteps(Recipe):
    def backward(self, job, step):
        for rows in 1, 4:
            if not (loss := self.loss(job, step, rows)).isnan():
                loss.backward()

    def update(self, step):
        if step % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()


class Unfrozen(Recipe):
    def make_model(self):
        model = super().make_model()
        model.hidden.requires_grad_(False)
        return model

    def backward(self, job, step):
        if step == 1:
            self.model.hidden.requires_grad_(True)
        super().backward(job, step)
        self.loss(job, step, 2).backward()


class LearnedScaleOutsideTheModel(Recipe):
    """Its gradient is NaN on a rank with no rows."""

    def make_optimizer(self):
        self.scale = nn.Parameter(torch.rand((), dtype=torch.float64))
        return torch.optim.SGD([*self.model.parameters(), self.scale], lr=0.1, momentum=0.9)

    def backward(self, job, step):
        self.optimizer.zero_grad()
        (self.loss(job, step, 1) * self.scale).backward()


class Sparse(Recipe):
    def make_model(self):
        return nn.Embedding(11, 11, sparse=True).double()

    def make_optimizer(self):
        return torch.optim.SparseAdam(self.model.parameters())


class MixedPrecision(Recipe):
    """The first scales overflow, so those updates are skipped, and later the scale grows again."""

    tolerance = 1e-3

    def __init__(self, seed):
        super().__init__(seed)
        self.scaler = torch.amp.GradScaler(
            "cpu", init_scale=2.0**30, backoff_factor=2**-10, growth_interval=2
        )
        self.objects.append(self.scaler)

    def make_model(self):
        return elastic_chaos.Model()

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def backward(self, job, step):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = self.loss(job, step, 2)
        if not loss.isnan():
            self.scaler.scale(loss).backward()

    def update(self, step):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class BatchNorm(Recipe):
    """Its statistics depend on the shares, so it is compared only among the ranks."""

    tolerance = None

    def make_model(self):
        model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Conv2d(5, 2, 2))
        model.register_buffer("unsaved", torch.rand(3), persistent=False)
        return model.to(memory_format=torch.channels_last)

    def loss(self, job, step, rows):
        x = torch.randn(rows, 3, 5, 5, generator=torch.Generator().manual_seed(step))
        return self.model(x[job.share(rows)] * self.model.unsaved[:, None, None]).square().mean()


RECIPES = Recipe.__subclasses__()


def follow_recipes(_, options, invitation):
    """In each recipe's job, rank 0 breaks step 1, and a newcomer takes its place after step 3."""
    results, rank = [], options.get("rank", 9)
    for make in RECIPES:
        if rank == 9:
            assert invitation.acquire(timeout=60)
        recipe, broken = make(rank), False
        with Elastic(*recipe.objects, bucket_cap_mb=1e-4 * (rank + 1), name=make.__name__, **options) as job:
            for step in job.steps(8):
                if step == 1 and rank == 0 and not broken:
                    broken = True
                    job.group.abort()
                recipe.backward(job, step)
                if job.sync():
                    recipe.update(step)
                    if step == 3 and rank == 0:
                        job.stop()
                        invitation.release()
                    if step == 3 and job.world_size == 3:
                        await_newcomer(job)
        state = [recipe.model.state_dict(), [*recipe.model.buffers()], recipe.optimizer.state_dict()["state"]]
        results.append(state)
    return results


def test_each_recipe_survives_a_failure_a_leaver_and_a_newcomer():
    with Job(3, follow_recipes, FORKING.Semaphore(0)) as job:
        job.start()
        _, *stayers = job.results()
    for make, results in zip(RECIPES, zip(*stayers, strict=True), strict=True):
        assert_identical(results)
        alone = make(0)
        for step in range(8):
            alone.backward(OneProcess(), step)
            alone.update(step)
        weights, expected = results[0][0], alone.model.state_dict()
        if make.tolerance is None:
            assert weights["1.num_batches_tracked"] == 8
        else:
            torch.testing.assert_close(weights, expected, rtol=0, atol=make.tolerance, msg=make.__name__)
            assert not all(
                torch.allclose(make(0).model.state_dict()[k], expected[k], atol=5e-3) for k in expected
            )


def without_shares(_, options):
    model = nn.Linear(1, 1, bias=False)
    with Elastic(model, **options) as job:
        for _ in job.steps(1):
            value = torch.tensor([job.rank + 1.0])
            model(value).backward()
            assert job.sync(value)
    return model.weight.grad.item(), value.item(), job.should_save


def test_ranks_count_equally_without_shares():
    with Job(2, without_shares) as job:
        assert job.results() == [(1.5, 1.5, True), (1.5, 1.5, False)]


def compressed(_, options):
    pretend_hosts(pytest.MonkeyPatch(), "ab"[options["rank"]])
    generator = torch.Generator().manual_seed(0)
    gradients = [
        torch.randn(2, size, generator=generator) * scale for size, scale in [(90, 1e-4), (300_001, 1e4)]
    ]
    model = nn.ParameterList(torch.zeros_like(each[0]) for each in gradients)
    # The second rank takes the first one's setting.
    with Elastic(model, compress=None if options["rank"] else "int8", **options) as job:
        for _ in job.steps(1):
            sum(weights @ each[job.rank] for weights, each in zip(model, gradients, strict=True)).backward()
    return [(weights.grad, each.mean(0)) for weights, each in zip(model, gradients, strict=True)]


def test_compressed_gradients_are_each_rounded_on_their_own_scale():
    with Job(2, compressed) as job:
        assert_identical(results := job.results())
    errors = [(rounded - exact).norm() / exact.norm() for rounded, exact in results[0]]
    assert max(errors) < 0.015 and errors[1] > 1e-4


def terminate_and_resume(_, options, checkpoint):
    noted, steps = [], []
    signal.signal(signal.SIGTERM, lambda *_: noted.append(True))
    for total in 100, 6:
        training = Training(options["rank"])
        with Elastic(*training.objects, **options) as job:
            if total == 6 and job.rank == 1:
                job.load_state_dict(torch.load(checkpoint))
            for step in itertools.chain(job.steps(4), job.steps(total)):
                training.backward(job, step)
                if job.sync():
                    training.update()
                    steps.append(step)
                # Rank 0 goes first, so rank 1 has the last word.
                if step == 1 + options["rank"]:
                    signal.raise_signal(signal.SIGTERM)
            assert job.stopped == (total == 100)
            if job.stopped and job.should_save:
                torch.save(job.state_dict(), checkpoint)
    return steps, noted, training.model.state_dict()


def test_sigterm_ends_the_loop_after_its_step_and_a_checkpoint_resumes_it(tmp_path):
    with Job(2, terminate_and_resume, tmp_path / "checkpoint") as job:
        steps, noted, weights = zip(*job.results(), strict=True)
    assert steps == ([0, 1, 3, 4, 5], [0, 1, 2, 3, 4, 5]) and noted == ([True], [True])
    assert_identical(weights)
    torch.testing.assert_close(weights[0], undisturbed(Training(), 6), rtol=0, atol=1e-12)


def misuse(process, options, mistake):
    model = nn.Linear(2, 3 if options["join"] and mistake == "another model" else 2)
    optimizer = torch.optim.SGD(model.parameters())
    with Elastic(model, optimizer, **options) as job:
        for step in job.steps(3):
            rows = job.share(4 + job.rank * (mistake == "own batch size"))
            model(torch.ones(5, 2)[rows]).mean().backward()
            if job.sync() and not (mistake == "skipped update" and job.rank == 1):
                optimizer.step()
            if (
                step == 0
                and mistake in ("another model", "nobody has the state")
                and not job.group.generation
            ):
                process.step.value = step
                await_newcomer(job)
                if mistake == "nobody has the state":
                    job.group.admit().result()
                    die()
    return job.step


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("own batch size", "from 4 to 5 rows"),
        ("skipped update", r"rank 0 has called optimizer.step\(\) more"),
    ],
)
def test_ranks_that_would_diverge_raise(mistake, message):
    with Job(2, misuse, mistake) as job:
        for process in job.processes:
            with pytest.raises(RuntimeError, match=message):
                process.result()


@pytest.mark.parametrize(
    ("mistake", "message", "founder"),
    [("another model", "another model", 3), ("nobody has the state", "had the training state is gone", None)],
)
def test_a_newcomer_that_cannot_catch_up_raises_alone(mistake, message, founder):
    with Job(1, misuse, mistake) as job:
        elastic_chaos.until(lambda: job.processes[0].step.value == 0, job)
        with pytest.raises(RuntimeError, match=message):
            job.start().result()
        assert job.processes[0].result() == founder


def test_mistakes_on_one_rank():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for arguments, options, message in [
        ([optimizer], {}, "must be a torch.nn.Module"),
        ([nn.LazyLinear(2)], {}, "no values yet"),
        ([model, optimizer, object()], {}, "object lacks"),
        ([model], {"compress": "zip"}, "compress must be"),
        ([model], {"bucket_cap_mb": 0}, "positive"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Elastic(*arguments, **options)
    handler = signal.getsignal(signal.SIGTERM)
    with Elastic(model, optimizer) as job:
        assert isinstance(job.group, blocking.ProcessGroup)
        with pytest.raises(TypeError, match="such as len"):
            job.share(torch.ones(4))
        for _ in job.steps(1):
            with pytest.raises(RuntimeError, match=r"only `if job\.sync"):
                optimizer.step()
            assert job.sync()
            with pytest.raises(RuntimeError, match="once in each step"):
                job.sync()
        with pytest.raises(RuntimeError, match=r"changed between backward\(\) and"):
            for _ in job.steps(2):
                model(torch.ones(2)).sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with pytest.raises(RuntimeError, match="before the first steps"):
            job.load_state_dict(job.state_dict())
        for _ in job.steps(2):
            break
        assert list(job.steps(3)) == [1, 2]
        with pytest.raises(RuntimeError, match="has failed 5 times"):
            for _ in job.steps(4):
                job.group.abort()
    assert signal.getsignal(signal.SIGTERM) is handler
    unsendable = Counter()
    unsendable.state_dict = lambda: {"function": print}
    with pytest.raises(TypeError, match="allow_pickle"), Elastic(model, unsendable) as job:
        next(job.steps(1))

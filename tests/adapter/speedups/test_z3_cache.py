import pytest

from tests.support import commands, stock

pytestmark = pytest.mark.slow


def test_shared_answers_equal_z3s_own_and_a_repeat_needs_no_solver(tmp_path):
    stock.python(
        """
        import ctypes, os, pathlib, pickle, random, signal, time
        import tilelang
        from tilelang import tvm
        from tvm import tirx
        from tlpool.adapter.speedups import native

        def term(rng, names, depth):
            if not depth:
                return rng.choice([*names, tirx.const(rng.randrange(1, 40))])
            a, b, n = term(rng, names, depth - 1), term(rng, names, depth - 1), rng.choice([2, 3, 8])
            return rng.choice([a + b, a - b, a * n, a // n, a % n, tirx.min(a, b), a & 7, a >> 1])

        def ask(seed, questions, steps=None):
            rng, analyzer = random.Random(seed), tvm.arith.Analyzer()
            if steps:
                analyzer.set_z3_rlimit(steps)
            x, y = names = tirx.Var("x", "int32"), tirx.Var("y", "int32")
            for name in names:
                analyzer.bind(name, tvm.ir.Range(0, rng.randrange(2, 99)))
            answers = [analyzer.can_prove(x // 4 * 4 + y % 4 < x + 4)]
            for _ in range(questions):
                with analyzer.constraint_scope(x + rng.randrange(9) > y):
                    answers.append(analyzer.can_prove(term(rng, names, 2) <= term(rng, names, 2)))
            return answers, analyzer

        def everything():
            # The longer ones start as repeats, and must then be replayed. Few steps give other answers.
            cases = [(seed, n, steps) for seed in range(12) for n in (3, 9) for steps in (None, 20)]
            return [ask(*case)[0] for case in cases]

        def in_a_fork(function):
            if not os.fork():
                pathlib.Path("answer").write_bytes(pickle.dumps(function()))
                os._exit(0)
            assert os.wait()[1] == 0
            return pickle.loads(pathlib.Path("answer").read_bytes())

        def interrupted():
            signal.signal(signal.SIGINT, lambda *_: None)
            signal.alarm(120)  # Z3's own handler can deadlock
            target = os.getpid()
            if not (sender := os.fork()):
                while os.getppid() == target:
                    os.kill(target, signal.SIGINT)
                    time.sleep(0.0002)
                os._exit(0)
            answers = everything()
            os.kill(sender, signal.SIGKILL)
            os.waitpid(sender, 0)
            return answers, made.value

        expected, text = everything(), ask(1, 5)[1].get_smtlib2()
        assert {True, False} == {answer for answers in expected for answer in answers}
        assert expected[::2] != expected[1::2]
        with native.installed_after(pathlib.Path.cwd(), {"z3_cache"}):
            pass
        made = ctypes.c_long.in_dll(ctypes.CDLL(str(*pathlib.Path.cwd().glob("*.so"))), "real_contexts")
        answers, contexts = in_a_fork(interrupted)
        assert answers == expected and contexts > 12
        assert in_a_fork(lambda: (everything(), made.value)) == (expected, 0)
        assert ask(1, 5)[1].get_smtlib2() == text
        """,
        cwd=tmp_path,
    )


@pytest.mark.parametrize("version", commands.tested_releases())
def test_a_counterexample_is_found_for_false_claims_and_never_for_true_ones(tmp_path, version):
    stock.python(
        """
        import ctypes, pathlib, random
        import tilelang
        from tilelang import tvm
        from tvm import tirx
        from tlpool.adapter.speedups import native

        def term(rng, names, depth):
            if not depth:
                return rng.choice(names) * rng.choice([1, 1, 5, -3]) + rng.randrange(-3, 4)
            a, b = term(rng, names, depth - 1), term(rng, names, rng.randrange(depth))
            odd, n = b * 2 + 1, rng.choice([-7, -2, 3, 8])
            condition = rng.choice([a < b, a <= b, tirx.any(a > b, a == 0), tirx.all(a >= b, a != 1)])
            return rng.choice([
                a + b, a - b, a * b, a // n, a % 5, a // odd, tirx.truncdiv(a, n), tirx.truncmod(a, 3),
                tirx.min(a, b), tirx.max(a, b), tirx.Select(condition, a, b),
                tirx.Select(tirx.Not(condition), a, n),
                a & 7, a & b, a | b, a ^ b, ~a, a >> 2, a << 3, a >> (b & 3),
            ])

        def proofs(offset):
            # The constraint leaves one value for each variable, in a way that only Z3 sees through.
            rng, answers = random.Random(0), []
            for _ in range(100):
                x, y = names = tirx.Var("x", "int32"), tirx.Var("y", "int32")
                analyzer, values = tvm.arith.Analyzer(), {name: rng.randrange(-3, 4) for name in names}
                analyzer.set_z3_rlimit(30_000)
                for name in names:
                    analyzer.bind(name, tvm.ir.Range(-3, 4))
                claimed = term(rng, names, rng.choice([1, 1, 2]))
                given = {name: tirx.const(value) for name, value in values.items()}
                value = tvm.arith.Analyzer().simplify(tirx.stmt_functor.substitute(claimed, given))
                with analyzer.constraint_scope(x * 7 + y == values[x] * 7 + values[y]):
                    answers.append(analyzer.can_prove(claimed == value + offset))
            return answers

        def in_a_thread(function):  # up to 0.1.13, a thread keeps its first context
            from concurrent.futures import ThreadPoolExecutor
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(function).result()

        earlier, z = tvm.arith.Analyzer(), tirx.Var("z", "int32")
        assert not earlier.can_prove(z * z > 0)
        expected = in_a_thread(lambda: proofs(0))
        assert sum(expected) > 40, sum(expected)
        with native.installed_after(pathlib.Path.cwd(), {"z3_cache"}):
            pass
        made = ctypes.c_long.in_dll(ctypes.CDLL(str(*pathlib.Path.cwd().glob("*.so"))), "real_contexts")
        assert sum(in_a_thread(lambda: proofs(1))) < 10  # 0.1.12 gives Z3 some operators inexactly
        assert made.value < 10  # TVM also asks Z3 about parts of a claim, and some of those are true
        assert in_a_thread(lambda: proofs(0)) == expected
        assert earlier.can_prove(z % 4 * (z % 4) != 2) and not earlier.can_prove(z * z > 1)
        """,
        cwd=tmp_path,
        env=commands.environment(version),
    )

import pytest

from tests.support import stock

pytestmark = pytest.mark.slow


def test_shared_answers_equal_z3s_own_and_a_repeat_needs_no_solver(tmp_path):
    stock.python(
        """
        import ctypes, os, pathlib, pickle, random, signal, time
        import tilelang
        from tilelang import tvm
        from tvm import tirx
        from tlpool.adapter.speedups import z3_cache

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
        with z3_cache.installed_after(pathlib.Path.cwd()):
            pass
        made = ctypes.c_long.in_dll(ctypes.CDLL(str(*pathlib.Path.cwd().glob("*.so"))), "real_contexts")
        answers, contexts = in_a_fork(interrupted)
        assert answers == expected and contexts > 24
        assert in_a_fork(lambda: (everything(), made.value)) == (expected, 0)
        assert ask(1, 5)[1].get_smtlib2() == text
        """,
        cwd=tmp_path,
    )

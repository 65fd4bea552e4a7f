import pytest

from tests.support import stock

pytestmark = pytest.mark.slow


def test_outputs_are_poisoned_unless_packed_and_a_mask_of_large_values_excuses_no_error():
    stock.python(
        """
        import torch, targets
        from tlpool.adapter.benchmark import comparison, workload

        def new_output(dtype):
            kernel = workload.outline(targets.from_packed(dtype), -1)
            with comparison.poisoned_outputs(kernel):
                return torch.empty(64, dtype=kernel.params[1].torch_dtype())

        assert new_output("float32").isnan().all() and (new_output("int8") == 127).all()
        packed, tolerance = new_output("float4_e2m1fn"), comparison.Tolerance(None, None)
        assert not torch.are_deterministic_algorithms_enabled()
        other = (~packed.view(torch.uint8)).view(packed.dtype)
        assert comparison.flaw("Output", packed, packed, tolerance) is None
        assert comparison.flaw("Output", packed, other, tolerance)

        masked = torch.ones(64, 64).triu(1).bool()
        want = torch.randn(64, 64, generator=torch.manual_seed(0)).masked_fill(masked, -1e9)
        assert comparison.flaw("Output", want.clone(), want, tolerance, None) is None
        assert comparison.flaw("Output", want.masked_fill(~masked, 1234), want, tolerance, None)
        """
    )

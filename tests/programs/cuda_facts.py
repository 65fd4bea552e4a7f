"""Uses torch's CUDA interface, and prints facts that must be the same on an H100 and under its simulation."""

import copy
import io
import json
import threading
import traceback

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

facts = {}


def fact(function):
    try:
        facts[function.__name__] = function()
    except Exception as error:
        facts[function.__name__] = "".join(traceback.format_exception(error))


def described(tensor):
    return f"{tensor.device} {tensor.dtype} {list(tensor.shape)}"


@fact
def factories():
    made = [
        torch.zeros(2, device="cuda"),
        torch.ones(2, 3, device=0, dtype=torch.int32),
        torch.full((2,), 7, device=torch.device("cuda", 0)),
        torch.arange(3, device=torch.device(0)),
        torch.tensor([[1.5], [2.5]], device="cuda:0"),
        torch.as_tensor(np.arange(2), device="cuda"),
        torch.eye(2).cuda(),
        torch.ones(1).to("cuda", torch.half, non_blocking=True),
        torch.ones(1, pin_memory=True).to(device=0),
    ]
    made += [made[0].new_tensor([4, 5]), made[1].new_ones(1), torch.ones_like(made[0], device="cpu")]
    made += [torch.ones(1).to(tensor=made[1]), torch.ones(1).type_as(made[7]), made[0].cpu(), made[0].long()]
    return [[described(each), each.tolist()] for each in made]


@fact
def questions():
    x = torch.zeros(4, device="cuda")
    places = [x.is_cuda, x.is_cpu, x.is_meta, x.get_device(), x.type(), x.to("meta").is_meta]
    return [*places, x[1:].data_ptr() - x.data_ptr(), x.data_ptr() % 256, x.to("cuda") is x, repr(x)]


@fact
def default_device():
    with torch.device("cuda"):
        found = [described(torch.ones(1))]
    torch.set_default_device("cuda")
    found += [described(torch.tensor([1])), described(torch.nn.Linear(1, 2).weight)]
    found += [described(torch.ones(1, device="cpu")), str(torch.get_default_device())]
    torch.set_default_device(None)
    return [*found, described(torch.ones(1))]


@fact
def sizes_from_values():
    lengths = torch.tensor([3, 0, 5], device="cuda", dtype=torch.int32)
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    rows = torch.arange(3, device="cuda").repeat_interleave(lengths)
    values = [int(starts[-1]), lengths.max().item(), rows.bincount().tolist(), rows.unique().tolist()]
    sliced = torch.empty(20, device="cuda")[starts[1] : starts[3]]
    return [*values, lengths[lengths > 0].tolist(), len(sliced), described(torch.zeros(starts[1]))]


@fact
def writes_through_views():
    x = torch.zeros(3, 3, device="cuda", dtype=torch.long)
    before = x + 1
    x[0] = 5
    x[[1, 2], [2, 0]] = torch.tensor([7, 8], device="cuda")
    x.t()[1].add_(1)
    x[x == 0] = -1
    torch.add(x[0], x[1], out=x[2])
    out = torch.cumsum(x[0], 0, out=torch.empty(0, device="cuda", dtype=torch.long))
    host = torch.empty(3, dtype=torch.long).copy_(x[1])
    return [x.tolist(), before.tolist(), host.tolist(), out.tolist(), x.cpu().numpy().sum().item()]


@fact
def outputs_that_are_inputs_or_empty():
    x = torch.tensor([3, 1, 2], device="cuda")
    torch.cumsum(x, 0, out=x)
    x.copy_(x)
    x[1:1] = 9
    return x.tolist()


@fact
def other_indices():
    x = torch.arange(6, device="cuda").view(2, 3)
    found = [torch.arange(9)[: x[1, 0]], x[list(np.array([1, 0]))], x[(0, 1), (1, 2)], x[:, [[0], [2]]]]
    found += [x.new([7, 8]), x.new(1, 2).fill_(4), torch.vmap(lambda row: row * 2)(x)]
    return [[described(each), each.tolist()] for each in found]


@fact
def long_loop():
    counts = torch.zeros(8, device="cuda", dtype=torch.int32)
    for step in range(500):
        counts[step % 7] += 1
    return counts.tolist()


@fact
def seeded_numbers():
    torch.manual_seed(7)
    drawn = [torch.randint(5, 1000, (4,), device="cuda"), torch.randint(1 << 40, (2,), device="cuda")]
    drawn += [torch.rand(3, device="cuda") * 1e4, torch.randn(3, device="cuda") * 100]
    drawn += [(torch.rand(3_000_000, device="cuda") < 0.25).sum(), torch.randperm(6, device="cuda")]
    drawn += [torch.randn(64, 32, device="cuda", dtype=torch.half).topk(2).indices.sum()]
    drawn += [torch.empty(999, device="cuda").bernoulli_(0.3).sum()]
    drawn += [torch.rand(500, device="cuda", dtype=torch.bfloat16).float().sum() * 8]
    drawn += [(torch.randperm(n, device="cuda") * torch.arange(n).cuda()).sum() for n in range(900, 940)]
    own = torch.Generator(device="cuda").manual_seed(1)
    drawn += [torch.randint(100, (3,), device="cuda", generator=own)]
    state = torch.cuda.get_rng_state()
    drawn += [torch.randint(100, (3,), device="cuda")]
    torch.cuda.set_rng_state(state)
    drawn += [torch.randint(100, (3,), device="cuda"), torch.randint(100, (3,))]
    return [each.long().tolist() for each in drawn]


@fact
def training():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model = torch.compile(copy.deepcopy(model.cuda()), backend="eager")
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast("cuda", torch.bfloat16):
        y = model(torch.randn(2, 4, device="cuda"))
        loss = y.softmax(-1)
    loss.sum().backward()
    optimizer.step()
    return [described(y), described(loss), [described(each.grad) for each in model.parameters()]]


@fact
def checkpointed_attention():
    attention = torch.nn.MultiheadAttention(8, 2).cuda()
    x = torch.randn(4, 2, 8, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        y = checkpoint(lambda x: attention(x, x, x)[0], x, use_reentrant=False)
        loss = y.square()
    loss.sum().backward()
    heads = torch.randn(2, 8, 4, 16, device="cuda", dtype=torch.half).transpose(1, 2)
    fused = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    return [described(y), described(loss), described(x.grad), fused.stride()]


@fact
def loading_a_large_data_set():
    images = torch.utils.data.TensorDataset(torch.zeros(1 << 17, 1024))
    loader = torch.utils.data.DataLoader(images, 2, num_workers=1, multiprocessing_context="fork", timeout=60)
    return described(next(iter(loader))[0].cuda().share_memory_())


@fact
def backward_sees_cuda():
    seen = []

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            seen.append(described(torch.empty(1, device=gradient.device)))
            return gradient * 2

    x = torch.ones(2, requires_grad=True)
    Twice.apply(x.cuda()).sum().backward()
    return [seen, described(x.grad), x.grad.tolist()]


@fact
def custom_ops():
    seen = []

    @torch.library.custom_op("facts::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        seen.append(str(x.device))
        return x * 2

    twice.register_fake(torch.empty_like)
    library = torch.library.Library("facts", "FRAGMENT")
    library.define("fill(Tensor(a!) x) -> ()")
    library.impl("fill", lambda x: seen.append(x.fill_(3).is_cuda), "CUDA")
    library.define("composite(Tensor x) -> Tensor")
    library.impl("composite", lambda x: x + x.is_cuda, "CompositeImplicitAutograd")
    x = torch.ones(2, device="cuda")
    with torch.inference_mode():
        torch.ops.facts.fill(x)
        y = twice(x).to(torch.int8).reshape(2, 1)
    return [seen, y.tolist(), torch.ops.facts.composite(x).tolist()]


@fact
def streams_and_graphs():
    stream, graph, event = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.Event(enable_timing=True)
    x = torch.ones(2, device="cuda")
    with torch.cuda.stream(stream), torch.cuda.device(0):
        found = [torch.cuda.current_stream() == stream]
        event.record()
        x.record_stream(stream)
    torch.cuda.current_stream().wait_event(event)
    with torch.cuda.graph(graph):
        found.append(torch.cuda.is_current_stream_capturing())
        y = x + 1
    graph.replay()
    torch.cuda.synchronize()
    return [
        *found,
        torch.cuda.is_current_stream_capturing(),
        described(y),
        bool(event.elapsed_time(event) >= 0),
    ]


@fact
def memory():
    before = torch.cuda.memory_allocated()
    x = torch.empty(1000, device="cuda")
    during = torch.cuda.memory_allocated()
    del x
    free, total = torch.cuda.mem_get_info()
    return [during - before, torch.cuda.memory_allocated() - before, bool(0 < free <= total)]


@fact
def files_and_threads():
    file, found = io.BytesIO(), []
    torch.save({"on_gpu": torch.arange(3, device="cuda"), "on_cpu": torch.arange(2)}, file)
    for place in (None, "cuda", "cpu"):
        file.seek(0)
        found += [[described(x), x.tolist()] for x in torch.load(file, map_location=place).values()]
    thread = threading.Thread(target=lambda: found.append(described(torch.ones(1, device="cuda"))))
    thread.start()
    thread.join()
    return found


print(json.dumps(facts, indent=1))

"""Memory snapshots in PyTorch's form, written from a made-up run."""

import pickle

from allocator import CachingAllocator


def frames(*places):
    return [{"filename": path, "line": line, "name": name} for path, line, name in places]


CALL = ("/site-packages/torch/nn/modules/module.py", 1790, "_call_impl")
LOADING = frames(("/site-packages/torch/nn/modules/module.py", 957, "_apply"), ("a.py", 1, "main"))
BACKWARD = frames(
    ("??", 0, "at::_ops::mm::call(at::Tensor const&)"),
    ("??", 0, "torch::autograd::generated::MmBackward0::apply(std::vector)"),
    ("??", 0, "torch::autograd::Engine::thread_main()"),
)
UPDATE = frames(("C:\\torch\\optim\\adam.py", 180, "_init_group"), ("a.py", 9, "main"))


def forward(line):
    return frames(("??", 0, "at::_ops::add_Tensor::call()"), ("/net.py", line, "forward"), CALL)


class Run:
    def __init__(self, room=None):
        self.allocator, self.events, self.live = CachingAllocator(room), [], {}
        self.levels = []
        """After each allocation: how many events there are, the allocated and reserved bytes."""
        self._segments = set()

    def allocate(self, nbytes, stack=()):
        piece = self.allocator.allocate(nbytes)
        now = {each for each in self.allocator.segments if each.end is None}
        for action, changed in (("free", self._segments - now), ("alloc", now - self._segments)):
            for each in changed:
                self._note(f"segment_{action}", each.address, each.nbytes)
        self._segments, self.live[piece] = now, nbytes
        self._note("alloc", piece.address, nbytes, stack)
        allocated = sum(each.nbytes for each in self.live)
        self.levels.append((len(self.events), allocated, self.allocator.reserved))
        return piece

    def free(self, *pieces):
        for piece in pieces:
            self.allocator.free(piece)
            self._note("free_requested", piece.address, self.live[piece])
            self._note("free_completed", piece.address, self.live.pop(piece))

    def snapshot(self, since=0):
        segments = []
        for segment in self._segments:
            blocks, at = [], segment.address
            for address, nbytes in sorted(p[1::-1] for p in self.live if p.segment is segment):
                blocks += [{"size": address - at, "state": "inactive"}]
                blocks += [{"size": nbytes, "state": "active_allocated", "frames": []}]
                at = address + nbytes
            segments.append(
                {"address": segment.address, "total_size": segment.nbytes, "blocks": blocks}
            )
        return {"segments": segments, "device_traces": [self.events[since:]]}

    def _note(self, action, address, nbytes, stack=()):
        self.events.append({"action": action, "addr": address, "size": nbytes, "frames": [*stack]})


def training(mib=1 << 20):
    """Two iterations of three layers."""
    run, states = Run(), []
    run.allocate(8 * mib, LOADING)
    for _ in range(2):
        maps = [run.allocate(32 * mib, forward(7)) for _ in range(3)]
        run.free(run.allocate(4 * mib, forward(8)))
        flowing, gradient = run.allocate(16 * mib, BACKWARD), run.allocate(8 * mib, BACKWARD)
        run.free(flowing, *maps)
        states = states or [run.allocate(16 * mib, UPDATE)]
        run.free(run.allocate(8 * mib, UPDATE), gradient)
    return run


def dumped(snapshot, path):
    path.write_bytes(pickle.dumps(snapshot))
    return path

"""Reading frames, and moving them to and from a GPU, while it computes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

import torch

from meshfuse.graphcast.variables import Frame

Key = TypeVar("Key")
Value = TypeVar("Value")


def read_ahead(
    files: Executor, read: Callable[[Key], Value], keys: Iterable[Key], turns: int = 1
) -> Iterator[Value]:
    """`map(read, keys)`, with each read begun so many turns before it is needed."""
    reads: deque[Future[Value]] = deque()
    for key in keys:
        reads.append(files.submit(read, key))
        if len(reads) > turns:
            yield reads.popleft().result()
    while reads:
        yield reads.popleft().result()


class Transfer:
    """Copies on a stream of its own. Make it in the thread that computes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams = None
        if device.type == "cuda":
            self.streams = torch.cuda.current_stream(device), torch.cuda.Stream(device)

    def upload(self, frame: Frame) -> Frame:
        """For a reading thread: returns once the frame has arrived."""
        if self.streams is None:
            return frame
        computing, copying = self.streams
        with torch.cuda.stream(copying):
            moved = {name: values.to(self.device) for name, values in frame.items()}
        for values in moved.values():
            values.record_stream(computing)
        return moved

    def download(self, frame: Frame) -> Callable[[], Frame]:
        """Start the copy, and return a function that waits for it and gives the frame."""
        if self.streams is None:
            return lambda: frame
        computing, copying = self.streams
        copying.wait_stream(computing)
        with torch.cuda.stream(copying):
            copies = {name: values.to("cpu", non_blocking=True) for name, values in frame.items()}
        arrived, sources = copying.record_event(), dict(frame)

        def wait() -> Frame:
            arrived.synchronize()
            sources.clear()  # their memory must not be reused before now
            return copies

        return wait

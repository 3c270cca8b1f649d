"""Moving frames to and from a GPU on a stream of their own, while it computes."""

from collections.abc import Callable

import torch

from meshfuse.graphcast.variables import Frame


class Transfer:
    """Make it in the thread that computes."""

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

"""Longer series of weather on the golden grid, ways to run commands on them, and a server."""

import json
import os
import signal
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import xarray as xr

from meshfuse.graphcast.writing.draft import Draft
from support.distributed import ranks
from support.graphcast.weather import GOLDEN, command


def series(count, first="2022-01-01"):
    """Analyses 6 h apart, with dates as `time`: the golden frames forwards and backwards."""
    golden = xr.load_dataset(GOLDEN / "input.nc", decode_timedelta=True).drop_encoding()
    frames = golden.isel(batch=0, time=abs((np.arange(count) + 4) % 8 - 4))
    frames = frames.drop_vars(["datetime", "toa_incident_solar_radiation"])
    return frames.assign_coords(time=pd.date_range(first, periods=count, freq="6h"))


def climatology_of(analyses, days):
    """In WeatherBench 2's form. It differs for each day and hour, so a wrong choice shows."""
    day = xr.DataArray(np.array(days), coords={"dayofyear": list(days)})
    hour = xr.DataArray(np.arange(0, 24, 6), coords={"hour": np.arange(0, 24, 6)})
    fields = analyses.drop_vars(["geopotential_at_surface", "land_sea_mask"])
    return (fields.mean("time") + fields.std("time") * np.sin(day + hour / 5)).astype(np.float32)


def verify(folder, *arguments):
    """The JSON, and what the command printed."""
    result = command("verify", *arguments, "--json", folder / "scores.json", "--overwrite")
    assert result.exit_code == 0, result.output
    return json.loads((folder / "scores.json").read_text()), result.output


def refusal(*arguments):
    result = command(*arguments)
    assert result.exit_code in (1, 2), result.output
    return result.output


def die_after_two_starts(arguments):
    """For a child process. It leaves wrong values in the third start, which is not recorded."""
    write, record = Draft.write, Draft.record

    def record_and_die(draft, entry, *rest):
        record(draft, entry, *rest)
        if entry == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def write_wrongly(draft, entry, lead, frame):
        return write(draft, entry, lead, {n: f * (entry < 2) for n, f in frame.items()})

    Draft.write, Draft.record = write_wrongly, record_and_die
    command(*arguments)


def interruptible(*arguments):
    """For a child process: the command, even if the tests were started to ignore these signals."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ranks.command("graphcast", *arguments)


@contextmanager
def served(folder, fails=lambda path: False):
    """The folder's URL. A request for which `fails` is true gets an error of the server."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            return self.send_error(503) if fails(self.path) else super().do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.socket.listen(128)  # zarr asks for many chunks at once
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()

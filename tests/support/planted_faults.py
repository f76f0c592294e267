"""Misuses of the engine that a sanitizer must report, to show that it is at work."""

import ctypes
import sys

import numpy as np

import engine

engine.init()
if sys.argv[1] == "address":
    short = np.ones(1000)
    beyond = (ctypes.c_double * 1001).from_address(short.ctypes.data)
    engine.allreduce(np.frombuffer(beyond), prescale_factor=2)
else:  # these counters are read without the lock
    counters = engine.global_process_set._port.lane.counters
    for _ in range(20):
        before = counters()["rounds"]
        handle = engine.allreduce_async(np.ones(1))
        while counters()["rounds"] == before:
            pass
        engine.synchronize(handle)

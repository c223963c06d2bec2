"""Checks and measures jaxdata on this machine's accelerator, within eight minutes.

    python -m benchmarks.accelerator [--photos FOLDER]

Run it from the checkout. It needs jaxdata's dependencies, apart from tfds, and no network, and it
installs nothing. It uses all of the GPUs or TPUs that JAX sees, and with none, eight CPU devices and
smaller sizes. It writes results.json and results.md after every step, and exits with 1 if jaxdata
failed or disagreed with the CPU.

Method
  Order      The parts run most telling first, each within a share of the time. Steps that do not
             fit in it run at the end, if time is left. One that fails or hangs is recorded.
  Processes  Only one is alive at a time, so it has the whole card. JAX's sides share one.
  Agreement  Each pipeline runs on one CPU device, and then on the devices: resident, not resident,
             and resumed from the CPU's state. "Close" allows one level of uint8 and 1e-4 of a float,
             and more in at most 2% of an example's values, where rounding picked another pixel.
  Rate       The median of three turns, after compiling. The consumer stays two batches ahead of
             the one it waits for, so the device is never idle on its account, and the clock stops
             when the last is ready. A peer keeps its fastest setting, and its batches are left
             where it makes them. Files are read from the system's cache.
  Memory     The most that JAX had in use on a device, seen after each batch, over what it had before.
  ResNet-50  bfloat16, and SGD with momentum. "Waiting" is the share of time from the end of a step
             until the next batch is ready. "Slower" compares the usual asynchronous loop with the
             same loop on a fixed batch, so it also counts the device's time for augmenting.
"""

import os

# Tests run side by side, so each keeps to one core. This must come before torch is imported.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "LOKY_MAX_CPU_COUNT": "1"}
# The same precision on every processor. The tests of bfloat16 ask for it by name.
os.environ["FEDUNLEARN_FLOAT32"] = "1"

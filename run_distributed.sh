#!/bin/sh
# run.sh on every TPU core, or on 2 processes without a TPU. NUM_CORES sets another number.
# On a pod, run it on every host. The hyperparameters are at the top of run.sh.
XLA_MLM_SPAWN=1 exec sh "$(dirname "$0")/run.sh" "$@"

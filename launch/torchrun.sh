#!/usr/bin/env bash
# Runs a reid-dist command on every GPU of this machine, restarting from the last checkpoint if a worker dies.
#
#   launch/torchrun.sh train --config cadnet_market1501 --data.root DATA --out RUN
#
# For several machines, run the same command on each, with
#   NNODES          the number of machines
#   RDZV_ENDPOINT   HOST:PORT of one machine
# Optional:
#   NPROC_PER_NODE  processes on this machine (default: one for each GPU)
#   NODE_ADDR       this machine's address, if the others cannot resolve its host name
#   MAX_RESTARTS    default 3
#   PYTHON          default python3
exec "${PYTHON:-python3}" -m reid_dist.cli.torchrun "$@"

#!/usr/bin/env bash
# Submits a sweep to a Ray cluster as a job, so that it keeps running after this terminal closes.
#
#   tune/submit.sh http://HEAD:8265 --config joint --data.root DATA --out DIR
#
# Every node needs reid-dist installed, and must access DATA, DIR and the search space file at the same absolute paths.
# RAY_AUTH_TOKEN must contain the cluster's token, if it has one.
set -euo pipefail

address=${1:?give the address of the cluster dashboard, then the arguments of reid-dist sweep}
shift
exec ray job submit --address "$address" -- "${PYTHON:-python3}" -m reid_dist sweep --address auto "$@"

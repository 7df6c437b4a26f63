#!/bin/sh
# Profile this note's kernel with ncu:  ./profile.sh [cpp|dsl] [--counters-only] [script options]
exec "${PYTHON:-python3}" -m cutegemm.lab.profile "$(dirname "$0")" "$@"

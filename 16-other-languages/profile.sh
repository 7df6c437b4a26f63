#!/bin/sh
# Profile one of this note's scripts with ncu:  ./profile.sh [SCRIPT] [--counters-only] [its options]
exec "${PYTHON:-python3}" "$(dirname "$0")/profile_script.py" "$@"

#!/usr/bin/env bash
# The guest's job: runs each line that the test sends as a command, with node.sh's functions at hand.
echo "command exit 0"
while read -r line; do
  timeout 600 bash -euo pipefail -c ". /job/node.sh; $line" < /dev/null 2>&1
  printf '\ncommand exit %s\n' $?
done

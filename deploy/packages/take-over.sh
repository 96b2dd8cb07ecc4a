#!/bin/sh
# The deb and the rpm run this when they are installed. A portleak that was installed by hand would hide theirs:
# systemd prefers a unit in /etc, and the shell a program in /usr/local.
set -eu
unit=/etc/systemd/system/portleak.service
packaged=/usr/lib/systemd/system/portleak.service
link=/etc/systemd/system/multi-user.target.wants/portleak.service

settings() { sed -e '/^#/d' -e 's,/usr/local/bin/,/usr/bin/,' "$1"; }

if [ -f "$unit" ] && [ ! -L "$unit" ]; then
  if [ "$(settings "$unit")" = "$(settings "$packaged")" ]; then
    mv "$unit" "$unit.by-hand"
    [ ! -L "$link" ] || ln -sfn "$packaged" "$link"
    echo "portleak: the package's unit replaces $unit, which is kept as $unit.by-hand."
  else
    echo "portleak: $unit differs from the package's unit, so it stays in force." >&2
    echo "portleak: move any changes of yours to \`systemctl edit portleak\`, delete that file and restart portleak." >&2
  fi
fi

if [ -f /usr/local/bin/portleak ] && [ ! -L /usr/local/bin/portleak ]; then
  echo "portleak: /usr/local/bin/portleak hides the package's command. Delete it: sudo rm /usr/local/bin/portleak" >&2
fi

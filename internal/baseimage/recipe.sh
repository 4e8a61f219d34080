#!/bin/sh
# Builds the base template: recipe.sh TREE IMAGE. TREE is scratch space. With PACKAGES, LIB and
# optionally Debian's SUITE after those, it adds the first two, LIB to /usr/local/lib, and IMAGE is a
# tar archive.
set -eu
tree=$1
image=$2

# shellcheck disable=SC2016 # mmdebstrap expands $1 in its hooks.
mmdebstrap --mode=root --variant=apt \
	--include=bash,ca-certificates,curl,git,less,ncurses-bin,netbase,passwd,procps,python-is-python3,python3,python3-pip,python3-venv,sudo"${3:+,$3}" \
	--dpkgopt='path-exclude=/usr/share/man/*' \
	--dpkgopt='path-exclude=/usr/share/locale/*' \
	--dpkgopt='path-exclude=/usr/share/doc/*' \
	--dpkgopt='path-include=/usr/share/doc/*/copyright' \
	--customize-hook='chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash user' \
	--customize-hook='if grep -q ^docker: "$1/etc/group"; then chroot "$1" usermod --append --groups docker user; fi' \
	"${5:-bookworm}" "$tree"

printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >"$tree/etc/sudoers.d/user"
chmod 0440 "$tree/etc/sudoers.d/user"
# The whole machine is disposable, so pip need not guard the system's Python.
printf '[global]\nbreak-system-packages = true\n' >"$tree/etc/pip.conf"
# mmdebstrap copied the host's.
: >"$tree/etc/resolv.conf"
: >"$tree/etc/hostname"

if [ $# -gt 2 ]; then
	cp -R --no-preserve=mode "$4/." "$tree/usr/local/lib/"
	exec tar --create --file "$image" --numeric-owner --xattrs --xattrs-include='*' --directory "$tree" .
fi

# A disk is this image grown, so it is small but laid out as a large one.
mkfs.ext4 -q -F -T default -b 4096 -m 1 -J size=64 -L coppice -d "$tree" "$image" 1G

#!/bin/sh
# Serves the emulated host's files. Runs in a mount namespace of its own, so nothing here outlives it.
# usage: export.sh SCRATCH USR_LAYERS BOOT VIRTIOFSD
set -eu
scratch=$1 usr=$2 boot=$3 virtiofsd=$4
root=$scratch/root

mount -t overlay -o "ro,lowerdir=$scratch/usr:$usr" overlay "$root/usr"
mount --bind -o ro "$boot" "$root/boot"
while read -r mode folder; do
    mkdir -p "$root/shares$folder"
    mount --bind -o "$mode" "$folder" "$root/shares$folder"
done <"$root/shares.txt"
while read -r folder replacement; do
    mount --bind -o ro "$replacement" "$root/shares$folder"
done <"$scratch/replaced.txt"
exec "$virtiofsd" --socket-path="$scratch/files.sock" -o source="$root" -o cache=always

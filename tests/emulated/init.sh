#!/bin/sh
# PID 1 of the emulated host. Sets up a root in memory, then runs each line that arrives on the command port.
set -eu
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8

mount -t tmpfs -o mode=755,size=90% root /mnt
cd /mnt
cp -a /bin /sbin /lib /lib64 /etc .
mkdir -p usr boot proc sys dev run root home var/lib var/log old
mkdir -m 1777 tmp var/tmp
ln -s ../run var/run
mount --bind /usr usr
mount --bind /boot boot
while read -r _ folder; do
    mkdir -p ".$folder"
    mount --bind "/shares$folder" ".$folder"
done </shares.txt
pivot_root . old
mount -t proc proc /proc
umount -l /old
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
mount -t cgroup2 -o nsdelegate,favordynmods cgroup2 /sys/fs/cgroup
mount --make-rshared /
echo "+cpuset +cpu +memory +pids" >/sys/fs/cgroup/cgroup.subtree_control
echo emulated >/proc/sys/kernel/hostname
modprobe overlay
ip link set lo up
if [ "$(uname -m)" = x86_64 ]; then
    modprobe kvm-amd
    python3 -IS /etc/patch_early.py
    # The first and the last cpuset make the kernel patch itself too.
    mkdir /sys/fs/cgroup/held
    # Most such patches come during boot, which was on one CPU for that reason.
    for cpu in 1 2 3 4 5 6 7; do
        echo 1 >/sys/devices/system/cpu/cpu$cpu/online
    done
fi

set +e
exec 3<>"$(echo /dev/vport*)"
echo "@@exit 0@@" >&3
while read -r line <&3; do
    sh -c "$line" </dev/null >&3 2>&3 3>&-
    echo "@@exit $?@@" >&3
done

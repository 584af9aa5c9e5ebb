#!/usr/bin/env bash
# Unpack Slurm and Kubernetes into FOLDER, for the tests that need them. Usage: install.sh FOLDER
# It needs root on Debian, and micromamba. Nothing is installed on the system, so no daemon is started.
set -euo pipefail
folder=$1
[ ! -e "$folder/complete" ] || exit 0
mkdir -p "$folder/debs"
cd "$folder/debs"
apt-get update -qq
apt-get download -qq slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge libmunge2 libhwloc15 liblua5.1-0 \
    containerd crun libyajl2 containernetworking-plugins busybox-static
for package in *.deb; do dpkg -x "$package" "$folder/debian"; done
for program in "$folder"/debian/usr/sbin/*-wlm; do ln -sf "${program##*/}" "${program%-wlm}"; done
cd ..
rm -rf debs
micromamba create -y -q -p "$folder/kubernetes" -c conda-forge kubernetes-server kubernetes-node kubernetes-client etcd
touch complete

#!/usr/bin/env bash
# Make a RunPod container into a machine that SkyPilot can log in to with PUBLIC_KEY.
# A step that fails does not stop the others, since the image may already have what it would install.
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

as_root apt-get update
as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes openssh-server rsync curl patch

# An SSH session does not inherit the image's variables, such as its PATH.
export -p | as_root tee /etc/profile.d/container_env.sh >/dev/null
# SkyPilot's set-up commands use sudo, which an image that runs as root may lack.
if [ "$(id -u)" = 0 ]; then echo 'alias sudo=""' >>~/.bashrc; fi

install -d -m 700 ~/.ssh
printf '\n%s\n' "$PUBLIC_KEY" >>~/.ssh/authorized_keys
chmod 600 ~/.ssh/authorized_keys
# A container may not set the audit id of a login, and by default PAM then refuses the login.
as_root sed -i '/pam_loginuid/s/required/optional/' /etc/pam.d/sshd
as_root mkdir -p /run/sshd
as_root ssh-keygen -A
as_root service ssh restart

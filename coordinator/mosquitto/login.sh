#!/bin/sh
# The first time, make up a password: as it is for the coordinator, which hands it on in invites, and hashed for Mosquitto.
set -eu
cd /srv/login

if [ ! -s hashed ]; then
    umask 077
    od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >password
    printf 'fedmlx:%s\n' "$(cat password)" >hashing
    mosquitto_passwd -U hashing
    mv hashing hashed
fi
# Mosquitto reads it as a user of its own, and warns unless it is that user's and closed to others.
chown mosquitto:mosquitto hashed
chmod 600 hashed

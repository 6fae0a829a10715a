# shellcheck shell=dash
# Runs in an ssh login that comes through the daemon. Without its path, dpkg would be busybox's.
set -ex
PATH=/usr/bin:/bin
main() { systemctl show --value --property MainPID minimalt; }
old=$(main)

cp /etc/minimalt/minimalt.toml /tmp/good.toml
echo 'mistake = 1' >> /etc/minimalt/minimalt.toml
/usr/bin/dpkg --install /packages/newer.deb 2>&1 | tee /tmp/said
grep 'the old daemon carries on' /tmp/said
[ "$(main)" = "$old" ]
minimalt status --json | grep '"binary_replaced": *true'

cat /tmp/good.toml > /etc/minimalt/minimalt.toml
/usr/bin/dpkg --install /packages/newer.deb
new=$(main)
[ "$new" != "$old" ]
[ "$(readlink "/proc/$new/exe")" = /usr/bin/minimalt ]
while [ -e "/proc/$old" ]; do sleep 0.2; done
systemctl is-active minimalt

# A line from the client shows that the login still works in both directions.
echo "upgraded from process $old to $new"
read -r line
echo "$line"

# shellcheck shell=dash
PATH=/bin:/usr/bin
nc -ll -p 9000 -e cat &
nc -ll -p 9001 -e sh -c 'systemctl reload minimalt 2>&1 && minimalt status --json 2>&1' &
mkdir /run/sshd
/usr/sbin/sshd -De &
until [ "$(netstat -ltn | grep -c -e ':900[01] ' -e '0:22 ')" = 3 ]; do sleep 0.1; done
echo "guest ready on $(uname -r)"
wait

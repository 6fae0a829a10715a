# shellcheck shell=bash
# Installs what is missing on Debian or Ubuntu. The other scripts source it.

MIN_RUST=1.95
PATH="$HOME/.cargo/bin:$PATH:/usr/sbin:/sbin"

# shellcheck disable=SC2034
BUILD_PACKAGES=(ca-certificates clang curl gcc iproute2 libbpf-dev libc6-dev make python3)

can_be_root() {
    [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null || { [ -t 0 ] && sudo true; }
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

installed_packages() {
    dpkg-query -W -f '${db:Status-Status} ${binary:Package}\n' |
        awk '$1 != "not-installed" && $1 != "config-files" { print $2 }' | sort
}

# Keeps these packages' services from starting at boot. An upgrade leaves them disabled.
disable_services() {
    local file
    [ $# -gt 0 ] || return 0
    for file in $(dpkg-query --listfiles "$@" | grep -E '^/etc/init.d/|lib/systemd/system/[^/]+$'); do
        if [[ $file = /etc/* ]]; then
            # It fails for a script that has no runlevel links, and so is not enabled.
            as_root update-rc.d "${file##*/}" disable &>/dev/null || true
        elif [ -d /etc/systemd/system ]; then
            as_root find /etc/systemd/system -lname "*lib/systemd/system/${file##*/}" -delete
        fi
    done
}

# The tests run their own instances of servers, so no system service is started or left enabled.
apt_install() (
    before=$(installed_packages) stubs=$(mktemp --directory)
    # Also after a failure or an interrupt, which may leave some of the packages installed.
    trap 'rm -r "$stubs"; disable_services $(comm -13 <(echo "$before") <(installed_packages))' EXIT
    # Packages start services through these two. Stubs in dpkg's PATH affect only this run, whereas
    # a policy-rc.d would affect the whole host.
    ln -s /bin/true "$stubs/invoke-rc.d"
    ln -s /bin/true "$stubs/deb-systemd-invoke"
    as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 apt-get install -y -qq \
        --no-install-recommends -o "DPkg::Path=$stubs:/usr/sbin:/usr/bin:/sbin:/bin" "$@" >/dev/null
)

install_packages() {
    local package missing=()
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian or Ubuntu, so make sure of these yourself: $*" >&2
        return
    fi
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if ! can_be_root; then
        echo "error: these packages are missing, and installing them needs root: ${missing[*]}" >&2
        exit 1
    fi
    echo "Installing: ${missing[*]}"
    as_root apt-get update -qq
    apt_install "${missing[@]}"
}

install_bpftool() {
    bpftool version >/dev/null 2>&1 && return
    if grep -qx 'ID=ubuntu' /etc/os-release; then
        install_packages linux-tools-common "linux-tools-$(uname -r)"
    else
        install_packages bpftool
    fi
}

install_rust() {
    local found
    found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) || true
    if printf '%s\n' "$MIN_RUST" "${found:-0}" | sort -CV; then return; fi
    echo "Installing: Rust $MIN_RUST, by rustup"
    command -v rustup >/dev/null ||
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain none
    rustup toolchain install --profile minimal "$MIN_RUST"
    export RUSTUP_TOOLCHAIN=$MIN_RUST
}

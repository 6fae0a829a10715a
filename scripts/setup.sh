# shellcheck shell=bash
# Installs what is missing on Debian or Ubuntu. The other scripts source it.

MIN_RUST=1.95
PATH="$HOME/.cargo/bin:$PATH:/usr/sbin:/sbin"

# shellcheck disable=SC2034
BUILD_PACKAGES=(build-essential ca-certificates clang curl libbpf-dev iproute2 ethtool python3)

can_be_root() {
    [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null || { [ -t 0 ] && sudo true; }
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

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
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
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

# A Raspberry Pi 5's Cortex-A76, under QEMU. scripts/platforms.sh sources this.
need qemu-aarch64-static "On Debian or Ubuntu, install the package qemu-user-static."

set_up() {
    install_python linux-aarch64 sysroot_linux-aarch64=2.28
    install_wheels aarch64-manylinux_2_28 "$env/lib/python$version/site-packages"

    # ONNX Runtime reads this file, and crashes on the host's. QEMU looks for every path under the sysroot first.
    mkdir -p "$env/aarch64-conda-linux-gnu/sysroot/proc"
    for ((core = 0; core < $(getconf _NPROCESSORS_CONF); core++)); do
        cat <<END
processor	: $core
Features	: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer	: 0x41
CPU architecture: 8
CPU variant	: 0x4
CPU part	: 0xd0b
CPU revision	: 1

END
    done >"$env/aarch64-conda-linux-gnu/sysroot/proc/cpuinfo"

    # Python is told that this script is its executable, so the workers that it starts are emulated too.
    cat >"$env/bin/emulated-python" <<'END'
#!/bin/sh
self=$(readlink -f "$0")
env=${self%/bin/*}
exec qemu-aarch64-static -cpu cortex-a76 -L "$env/aarch64-conda-linux-gnu/sysroot" -E LD_LIBRARY_PATH="$env/lib" \
    -0 "$self" "$env/bin/python3" "$@"
END
    ln -s bin/emulated-python "$env/run-python"
}

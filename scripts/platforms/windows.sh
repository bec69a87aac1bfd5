# Windows 10, under Wine. scripts/platforms.sh sources this.
need wine "On Debian or Ubuntu, install the packages wine and wine64."

# Wine's folder holds a link to /, which tools that search the clone would follow, so it lies elsewhere.
export WINEPREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/fobor-wine
[ -d "$WINEPREFIX" ] || rm -f "$env/installed"

set_up() {
    need x86_64-w64-mingw32-gcc "On Debian or Ubuntu, install the package gcc-mingw-w64-x86-64-win32."
    install_python win-64
    install_wheels x86_64-pc-windows-msvc "$env/Lib/site-packages"
    mkdir -p "$WINEPREFIX"
    WINEDEBUG=-all wine winecfg -v win10

    # The next three steps fill gaps in Wine 8. Wheels written in Rust need ProcessPrng.
    x86_64-w64-mingw32-gcc -shared -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" -x c - -ladvapi32 <<'END'
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
END
    # Python's platform and shutil modules do without these two where they are absent.
    rm "$env/DLLs/_wmi.pyd"
    printf 'import _winapi\n\ndel _winapi.CopyFile2\n' >"$env/Lib/site-packages/sitecustomize.py"

    # Under Wine, Python can't start with a Linux file as a standard stream, so each of them is made a pipe.
    cat >"$env/run-python" <<'END'
#!/usr/bin/env bash
set -o pipefail
env=$(dirname "$(readlink -f "$0")")
export WINEPREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/fobor-wine WINEDEBUG=-all WINEPATH="Z:$env;Z:$env/Library/bin"
export WINEDLLOVERRIDES=ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b
{ true | wine "$env/python.exe" "$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat
END
}

# Runs a compiler command, and fails it if ptxas reports that it serialised wgmma or ignored
# setmaxnreg. It does so as mere information, which no flag turns into an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case "$output" in
  *"Potential Performance Loss"*)
    echo "error: the kernel named above would run far below its speed." >&2
    exit 1
    ;;
esac
exit $status

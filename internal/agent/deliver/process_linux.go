package deliver

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// tick is the unit of times in /proc.
const tick = 10 * time.Millisecond

func inspect(pid int) (process, error) { return inspectAt(pid, time.Now) }

func inspectAt(pid int, now func() time.Time) (p process, err error) {
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return p, errors.New("/proc is missing, or belongs to another PID namespace")
	}
	dir := fmt.Sprint("/proc/", pid)
	info, dirErr := os.Stat(dir)
	stat, statErr := os.ReadFile(dir + "/stat")
	status, statusErr := os.ReadFile(dir + "/status")
	var uptime unix.Timespec
	if err := cmp.Or(dirErr, statErr, statusErr, unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime)); err != nil {
		return p, fmt.Errorf("%w (hidepid and ProtectProc= hide other users' processes)", err)
	}
	// The name is in brackets, and may itself have brackets and spaces.
	_, rest, _ := strings.Cut(string(stat), "(")
	end := strings.LastIndex(rest, ")")
	fields := strings.Fields(rest[end+1:])
	const startField = 19
	if end < 0 || len(fields) <= startField {
		return p, fmt.Errorf("%s/stat has an unknown format", dir)
	}
	_, users, _ := strings.Cut(string(status), "\nUid:")
	_, groups, _ := strings.Cut(string(status), "\nGid:")
	ticks, ticksErr := strconv.ParseInt(fields[startField], 10, 64)
	_, userErr := fmt.Sscan(users, &p.user)
	_, groupErr := fmt.Sscan(groups, &p.group)
	p.name, p.started = rest[:end], now().Add(time.Duration(ticks)*tick-time.Duration(uptime.Nano()))
	// That date moves when the clock is set forward. The folder's does not: it is
	// from when something first looked at the process, as a service manager does at once.
	if info.ModTime().Before(p.started) {
		p.started = info.ModTime()
	}
	return p, cmp.Or(ticksErr, userErr, groupErr)
}

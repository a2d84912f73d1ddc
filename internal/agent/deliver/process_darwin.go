package deliver

import (
	"time"

	"golang.org/x/sys/unix"
)

func inspect(pid int) (process, error) {
	info, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	if err != nil {
		return process{}, err
	}
	return process{
		name: unix.ByteSliceToString(info.Proc.P_comm[:]), started: time.Unix(info.Proc.P_starttime.Unix()),
		user: info.Eproc.Pcred.P_ruid, group: info.Eproc.Pcred.P_rgid,
	}, nil
}

package deliver

import (
	"errors"
	"fmt"
	"os/user"
	"runtime"
	"strconv"
)

// GroupID turns a group's name or number into a [Config.Group]. An empty name gives nil.
func GroupID(name string) (*int, error) {
	if name == "" {
		return nil, nil
	}
	if runtime.GOOS == "windows" {
		return nil, errors.New("files have no group on Windows; set the folder's ACL, and use the mode 0644")
	}
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	id, err := strconv.ParseUint(name, 10, 31)
	if err != nil {
		return nil, fmt.Errorf("there is no group %q; give its name or number", name)
	}
	return new(int(id)), nil
}

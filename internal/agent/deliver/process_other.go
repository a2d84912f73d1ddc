//go:build !linux && !darwin && !windows

package deliver

import "errors"

func inspect(int) (process, error) { return process{}, errors.ErrUnsupported }

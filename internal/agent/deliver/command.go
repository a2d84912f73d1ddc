package deliver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

// Command runs line, as it is, in the system's shell. Logs give its name, because the line may hold a secret.
func Command(name, line string) Hook {
	return Hook{Name: name, Detail: line, Run: func(ctx context.Context, facts []string) error {
		var output firstOutput
		cmd := shell(ctx, line)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), facts...), &output, &output
		// A server that the command starts may keep the output open.
		cmd.WaitDelay = time.Second
		err := cmd.Run()
		if err == nil || errors.Is(err, exec.ErrWaitDelay) {
			return nil
		}
		err = cmp.Or(context.Cause(ctx), err)
		// The command may print a key.
		if text, _, _ := strings.Cut(string(output), "-----BEGIN"); strings.TrimSpace(text) != "" {
			return fmt.Errorf("%w: %s", err, strings.TrimSpace(text))
		}
		return err
	}}
}

// firstOutput keeps the first KiB.
type firstOutput []byte

func (o *firstOutput) Write(data []byte) (int, error) {
	*o = append(*o, data[:min(len(data), 1024-len(*o))]...)
	return len(data), nil
}

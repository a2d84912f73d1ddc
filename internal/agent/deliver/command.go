package deliver

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"regexp"
)

// Command runs line, as it is, in the system's shell. Logs give its name, because the line may hold a secret.
func Command(name, line string) Hook {
	return Hook{Name: name, Detail: line, Run: func(ctx context.Context, facts []string) error {
		cmd := shell(ctx, line)
		cmd.Env = append(os.Environ(), facts...)
		// Without a capture, the output goes to the null device.
		output, err := newCapture()
		if err != nil {
			return causeOf(ctx, cmd.Run())
		}
		defer output.close()
		cmd.Stdout, cmd.Stderr = output.sink, output.sink
		if err = causeOf(ctx, cmd.Run()); err == nil {
			return nil
		}
		if text := quotable(output.read()); len(text) > 0 {
			return fmt.Errorf("%w: %s", err, text)
		}
		return err
	}}
}

// causeOf blames a failure on the end of ctx, if that has come.
func causeOf(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(context.Cause(ctx), err)
}

// A capture takes a command's output.
type capture struct {
	// sink stays writable for a daemon that inherits it, also after close and after the agent's exit.
	sink *os.File
	// read returns the start of the output. Call it once, after the command has ended.
	read  func() []byte
	close func()
}

const (
	// quoted is how many bytes of output an error can have.
	quoted = 1024
	// captured is more, so that keyLike knows a key that starts just before the limit.
	captured = quoted + 128
)

// keyLike matches the start of a key in PEM, in bare base64 or hexadecimal, as OpenSSL prints one, and in DER.
var keyLike = regexp.MustCompile(`-----BEGIN|[A-Za-z0-9+/]{60}|([0-9a-f]{2}:){15}|[\x00-\x06]`)

// quotable returns the start of output, up to anything that may be a key.
func quotable(output []byte) []byte {
	if found := keyLike.FindIndex(output); found != nil {
		output = output[:found[0]]
	}
	return bytes.TrimSpace(output[:min(len(output), quoted)])
}

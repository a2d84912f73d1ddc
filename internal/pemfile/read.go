// Package pemfile reads certificates and keys from PEM as people save it, and
// writes them in one clean form. Unlike encoding/pem it never skips a damaged
// block. Its errors never quote the input, which may hold a key.
package pemfile

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// MaxSize is the largest input, in bytes.
const MaxSize = 4 << 20

// ReadFile returns the bytes of a regular file of at most MaxSize bytes.
// Content that cannot be PEM is a *FormatError.
func ReadFile(path string) ([]byte, error) {
	// Opening a pipe would block, so look first.
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s: %w", path, foreign(formatError("not a regular file")))
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, MaxSize+1))
	if err == nil && len(data) > MaxSize {
		return nil, fmt.Errorf("%s: %w", path, tooLarge())
	}
	return data, err
}

// ReadText is [ReadFile], and then [Text].
func ReadText(path string) (string, error) {
	data, err := ReadFile(path)
	if err != nil {
		return "", err
	}
	return Text(data)
}

// A FormatError says that the content is at fault, and not the disk.
type FormatError struct {
	message string
	foreign bool
}

func (e *FormatError) Error() string { return e.message }

// IsForeign reports whether err is about something other than plain PEM, such
// as DER or an encrypted key. A file that is still being written never is.
func IsForeign(err error) bool {
	format, ok := errors.AsType[*FormatError](err)
	_, otherKey := errors.AsType[*KeyError](err)
	return ok && format.foreign || otherKey
}

func formatError(message string) *FormatError { return &FormatError{message: message} }

func foreign(err *FormatError) error {
	err.foreign = true
	return err
}

func lineError(line int, message string) *FormatError {
	return formatError(fmt.Sprintf("line %d: %s", line, message))
}

func tooLarge() error { return foreign(formatError("larger than the limit of 4 MiB")) }

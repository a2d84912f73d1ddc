package sftp

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/certrotor/certrotor/trust/internal/localfile"
)

// A location is a file on another machine.
type location struct{ user, addr, path string }

// parseURL takes what follows "sftp:". Unlike url.Parse, it lets through the
// backslashes of DOMAIN\user and C:\k\ca.crt, and its errors never quote a password.
func parseURL(place string) (location, error) {
	place, isURL := strings.CutPrefix(place, "//")
	authority, path, _ := strings.Cut(place, "/")
	at := strings.LastIndex(authority, "@")
	server, err := url.Parse("//" + authority[at+1:])
	if !isURL || at < 1 || err != nil || server.Hostname() == "" || server.Host != authority[at+1:] || path == "" {
		return location{}, errors.New("write it as sftp://USER@HOST[:PORT]/PATH, such as sftp://core@node-1/C:/k/kubelet-ca.crt")
	}
	if strings.Contains(authority[:at], ":") {
		return location{}, errors.New("a password is not accepted; authenticate with a key")
	}
	port, err := strconv.ParseUint(cmp.Or(server.Port(), "22"), 10, 16)
	if err != nil || port == 0 {
		return location{}, errors.New("the port must be from 1 to 65535")
	}
	user, userErr := url.PathUnescape(authority[:at])
	path, pathErr := url.PathUnescape(path)
	if userErr != nil || pathErr != nil {
		return location{}, errors.New("write a percent sign as %25")
	}
	u := location{user: user, addr: net.JoinHostPort(server.Hostname(), strconv.FormatUint(port, 10)), path: "/" + path}
	if u.hasDrive() {
		u.path = strings.ReplaceAll(u.path, `\`, "/")
	}
	if strings.HasSuffix(u.path, "/") {
		return location{}, localfile.ErrNotRegular
	}
	return u, nil
}

// hasDrive reports whether the path is like /C:/k, as OpenSSH for Windows wants it.
func (u location) hasDrive() bool {
	return len(u.path) > 3 && u.path[2] == ':' && (u.path[3] == '/' || u.path[3] == '\\')
}

package control

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/store"
)

// A Reporter keeps one entry's report, and shows that its agent runs. Its
// failures are silent: they cost a view of the agent, never a certificate.
type Reporter struct {
	files   store.Config
	alive   disk.Lock
	written []byte
}

// NewReporter touches nothing until the first Write. Without a Dir it never does.
func NewReporter(files store.Config) *Reporter {
	return &Reporter{files: files, alive: disk.NewLock(path(files, aliveSuffix))}
}

// Write replaces the report, unless it is unchanged or another process keeps the entry.
func (r *Reporter) Write(report Report) {
	if r.files.Dir == "" {
		return
	}
	file := path(r.files, reportSuffix)
	if r.written == nil {
		_ = disk.MkdirAll(r.files.Dir)
	}
	if err := r.hold(); err != nil {
		return
	}
	if r.written == nil {
		own := []string{file, DeliveredPath(r.files), RenewPath(r.files)}
		disk.RemoveLeftoversIn(r.files.Dir, func(name string) bool { return slices.Contains(own, filepath.Join(r.files.Dir, name)) })
	}
	undated, _ := json.Marshal(report)
	if _, err := os.Stat(file); err == nil && bytes.Equal(undated, r.written) {
		return
	}
	report.Updated = time.Now().UTC().Truncate(time.Second)
	dated, _ := json.Marshal(report)
	err := disk.Writer{Volatile: true}.WriteFile(file, dated, 0o600)
	if err != nil {
		// A full disk, or a folder that takes no new file, still has room in the old report.
		err = os.WriteFile(file, dated, 0o600)
	}
	if err == nil {
		r.written = undated
	}
}

// hold waits out a reader, which has the lock for a moment only.
func (r *Reporter) hold() error {
	err := r.alive.Hold()
	for try := 0; try < 10 && errors.Is(err, disk.ErrLocked); try++ {
		time.Sleep(10 * time.Millisecond)
		err = r.alive.Hold()
	}
	return err
}

// Close leaves the last report in place.
func (r *Reporter) Close() { _ = r.alive.Release() }

// RemoveReport deletes the report of an entry, unless an agent keeps that.
func RemoveReport(files store.Config) {
	if files.Dir != "" && !Running(files) {
		_ = os.Remove(path(files, reportSuffix))
	}
}

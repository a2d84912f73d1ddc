package control

import (
	"path/filepath"
	"testing"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/store"
)

func TestAFirstReportDoesNotSpoilAnotherWrite(t *testing.T) {
	for _, pathOf := range []func(store.Config) string{DeliveredPath, RenewPath} {
		files := store.Config{Dir: t.TempDir(), Prefix: "db"}
		reporter := NewReporter(files)
		t.Cleanup(reporter.Close)
		writer := disk.Writer{Before: func(operation string) error {
			if operation == "rename" {
				reporter.Write(Report{})
			}
			return nil
		}}
		if err := writer.WriteFile(pathOf(files), nil, 0o600); err != nil || ReadReport(files) == nil {
			t.Errorf("%s: %v, with the report %v", filepath.Base(pathOf(files)), err, ReadReport(files))
		}
	}
}

package rollover

import (
	"strings"
	"testing"
)

func TestWhichRolloverARunWorksOn(t *testing.T) {
	at := func(step int) record { return record{From: "old", To: "new", Done: map[string]int{"cp-1": step}} }
	back := record{From: "new", To: "old", Back: true, Done: map[string]int{}}
	for name, test := range map[string]struct {
		record record
		run    invocation
		want   string
	}{
		"the first":                                {record{}, invocation{host: "cp-1"}, "begin"},
		"after a kill":                             {at(3), invocation{host: "cp-1"}, "resume"},
		"after a kill, with the same files":        {at(3), invocation{host: "cp-1", given: "new"}, "resume"},
		"after a kill, with other files":           {at(3), invocation{host: "cp-1", given: "other"}, "is not finished"},
		"killed before its last words":             {at(len(steps)), invocation{host: "cp-1"}, "resume"},
		"a second host":                            {at(0), invocation{host: "cp-2", given: "new"}, "begin"},
		"a second host without files":              {at(0), invocation{host: "cp-2"}, "the same --new-ca"},
		"a second host with other files":           {at(0), invocation{host: "cp-2", given: "other"}, "is not finished"},
		"the next rollover":                        {at(finished()), invocation{host: "cp-1"}, "begin"},
		"only the cross is left":                   {at(finished()), invocation{host: "cp-1", hasCross: true}, "resume"},
		"the next, while the cross is in use":      {at(finished()), invocation{host: "cp-1", hasCross: true, given: "other"}, "cross-signed"},
		"a stolen key, while the cross is in use":  {at(finished()), invocation{host: "cp-1", hasCross: true, compromised: true}, "begin"},
		"the old key is stolen after the rollover": {at(finished()), invocation{host: "cp-1", hasCross: true, compromised: true, given: "new"}, "resume"},
		"another host has turned back":             {back, invocation{host: "cp-2"}, "resume"},
		"a stolen key on the way back":             {back, invocation{host: "cp-1", compromised: true}, "on its way back"},
	} {
		got := "begin"
		if resume, err := test.run.resumes(test.record); err != nil {
			got = err.Error()
		} else if resume {
			got = "resume"
		}
		if !strings.Contains(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

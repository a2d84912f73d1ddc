package simulate

import "encoding/json"

// The JSON form gives every time in hours.
type jsonResult struct {
	Scenario           jsonScenario     `json:"scenario"`
	Generations        []jsonGeneration `json:"generations"`
	Requests           int              `json:"requests"`
	BusiestHour        int              `json:"busiestHour"`
	BusiestMinute      int              `json:"busiestMinute"`
	FailedTries        int              `json:"failedTries"`
	Expired            int              `json:"expired"`
	RequestsPerHour    []int            `json:"requestsPerHour"`
	FailedTriesPerHour []int            `json:"failedTriesPerHour"`
}

type jsonScenario struct {
	Nodes       int     `json:"nodes"`
	Lifetime    float64 `json:"lifetimeHours"`
	Threshold   float64 `json:"threshold"`
	Spread      float64 `json:"spread"`
	Generations int     `json:"generations"`
	RestartAt   float64 `json:"restartAtHour"`
	OutageAt    float64 `json:"outageAtHour"`
	OutageFor   float64 `json:"outageHours"`
	Seed        uint64  `json:"seed"`
}

type jsonGeneration struct {
	First       float64 `json:"firstAtHour"`
	Last        float64 `json:"lastAtHour"`
	PerHour     float64 `json:"meanPerHour"`
	BusiestHour int     `json:"busiestHour"`
}

// JSON returns the Result as one line.
func (r *Result) JSON() []byte {
	s := r.Scenario
	out := jsonResult{
		Scenario: jsonScenario{
			s.Nodes, s.Lifetime.Hours(), s.Window.Threshold, s.Window.Spread, s.Generations,
			s.RestartAt.Hours(), s.OutageAt.Hours(), s.OutageFor.Hours(), s.Seed,
		},
		Requests: sum(r.Requests), BusiestHour: r.BusiestHour, BusiestMinute: r.BusiestMinute,
		FailedTries: sum(r.FailedTries), Expired: r.Expired, RequestsPerHour: r.Requests, FailedTriesPerHour: r.FailedTries,
	}
	for _, g := range r.Generations {
		out.Generations = append(out.Generations, jsonGeneration{g.First.Hours(), g.Last.Hours(), g.PerHour, g.BusiestHour})
	}
	// Only a NaN or an infinity could fail, and no valid Scenario has one.
	data, _ := json.Marshal(out)
	return append(data, '\n')
}

gateway:
  teams:
    research:  # a key's name, or a value of the tokens' gateway.oidc.teamClaim
      models: ["Qwen/*"]
      requestsPerMinute: 600
      tokensPerMinute: 2000000
      maxRequests: 64
    default:  # for each caller that is in no other team
      requestsPerMinute: 60
